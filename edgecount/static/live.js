"use strict";

const POLL_INTERVAL_MS = 700, REQUEST_TIMEOUT_MS = 4000;
// What the server need not send again. A footprint is the aircraft's position followed by the frame's four corners.
const received = { flightName: "", frameIndex: -1, footprints: [] };

const viewport = new Viewport($("#map"), (context) => {
  const { footprints } = received, latest = footprints.at(-1);
  if (!latest) return $("#scale-bar").replaceChildren();
  drawMap(context, viewport, [
    ...footprints.map((xy) => ({ path: buildPath(xy.slice(2)), fill: xy === latest ? "#ffd600" : "#8fc7a0" })),
    { path: buildPath(footprints.flatMap((xy) => xy.slice(0, 2))), stroke: "#000", widthPx: 1.5 },
  ]);
  drawMapPoints(context, viewport, latest.slice(0, 2), "#000", 10);
}, { fitFraction: 0.84 });

function setBanner(textContent, className = "") {
  Object.assign($("#banner"), { textContent, className });
}

async function drawFrame({ image_url: src, detections_xy: detectionsXy, animal_px: animalPx }) {
  const image = createElement("img", { src });
  await image.decode();
  const context = Object.assign($("#frame"), { width: image.width, height: image.height }).getContext("2d");
  const style = { halfWidth: Math.max(2.5, 0.7 * animalPx), colour: SPECIES_COLOURS[0], lineWidth: 1.2 };
  context.drawImage(image, 0, 0);
  for (const [x, y] of detectionsXy) drawMarker(context, x, y, style);
}

function renderValidation(validation) {
  const { status = "validated", reasons = [], unfamiliar_frame_fraction: frames, unfamiliar_detection_fraction: detections } = validation ?? {};
  const fractions = Object.entries({ frames, detections }).filter(([, value]) => Number.isFinite(value))
    .map(([name, value]) => `${Math.round(100 * value)}% of ${name}`).join(", ");
  const texts = reasons.map((reason) => reason.replace("_", " ") + (reason === "unfamiliar_imagery" ? ` (${fractions})` : ""));
  const verdict = texts.length ? `Unvalidated: ${texts.join(", ")}` : "Unchecked: the imagery cannot be compared with the model's training";
  Object.assign($("#validation"), { hidden: status === "validated", textContent: `${verdict}. Review the flight before you use this total.` });
}

function renderHealth(state) {
  const values = {
    Autopilot: state.is_link_up ? "linked" : "none",
    GPS: state.height_m === null ? "no fix" : `fix, ${state.height_m.toFixed(0)} m up`,
    "Frames used": formatCount(state.frame_counts.used ?? 0),
    Dropped: formatCount(state.frame_counts.dropped ?? 0),
    Failed: formatCount(state.frame_counts.failed ?? 0),
    "Photos waiting": state.pending_count && formatCount(state.pending_count),
    Delay: state.frame && `${state.frame.latency_s.toFixed(2)} s`,
    "Disk free": state.free_bytes !== null && `${(state.free_bytes / 1e9).toFixed(1)} GB`,
    Temperature: state.temperature_c !== null && `${state.temperature_c.toFixed(0)} °C`,
  };
  $("#health").replaceChildren(...Object.entries(values).filter(([, value]) => value).map(
    ([name, value]) => createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)),
  ));
}

async function refreshPage() {
  const query = { flight_name: received.flightName, footprint_count: received.footprints.length, frame_index: received.frameIndex };
  const response = await fetch(`state?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  const state = await response.json(), { flight_name: flightName, frame, totals, conditions } = state;
  if (flightName !== received.flightName) Object.assign(received, { flightName, frameIndex: -1, footprints: [] });
  // The server's y axis points north, and the map's points south.
  for (const xy of state.footprints) received.footprints.push(xy.map((value, index) => (index % 2 ? -value : value)));
  if (frame?.image_url) {
    await drawFrame(frame);
    received.frameIndex = frame.index;
  }
  viewport.fit(computeBounds(received.footprints));
  renderHealth(state);
  renderValidation(state.validation);
  $("#total").textContent = totals.length ? formatCount(totals.reduce((sum, [, count]) => sum + count, 0)) : "–";
  $("#species").textContent = totals.map(([name, count]) => (totals[1] ? `${name} ${formatCount(count)}` : name)).join(" · ");
  if (frame) $("#caption").textContent = `${flightName}, frame ${formatCount(frame.index)}, ${frame.age_s.toFixed(0)} s ago`;
  if (!flightName) setBanner("Starting", "idle");
  else if (state.has_landed) setBanner("Landed: results are written", "idle");
  else if (conditions.length) setBanner(conditions.join(", "), conditions.join() === "paused" ? "idle" : "");
  else setBanner(totals.length ? "Counting" : "Recording", "healthy");
}

async function pollServer() {
  if (!document.hidden) {
    await refreshPage().catch(() => {
      received.flightName = ""; // a restarted server rebuilds its footprints, so request all of them again
      setBanner("No connection: this page is out of date");
    });
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

history.replaceState(null, "", location.pathname); // removes the token from the address bar
pollServer();
