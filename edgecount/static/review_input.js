"use strict";

const MIN_DISPLAY_MS = 500; // the default double-click interval on Windows and macOS
const DECISION_KEYS = /^(enter|a|r|x|l|delete| )$/;
const speciesInput = $("#new-species input");
const getPageId = () => `${client.view?.name} ${client.view?.order} ${client.view?.page?.index}`;

async function handleKey(key, isShiftDown) {
  const { view, state } = client, orders = Object.keys(view.orderLabels);
  const pageOffset = { n: 1, pagedown: 1, p: -1, pageup: -1 }[key], nextView = { g: thumbnailView, f: frameView }[key];
  if (pageOffset) return client.showPage(view, view.page.index + pageOffset);
  if (nextView && !state.is_annotation_only) return client.showPage(nextView, nextView.page?.index);
  if (/^[1-9]$/.test(key)) return key <= client.speciesNames.length && view.selectSpecies(key - 1);
  if (key === "enter") {
    await view.confirmPage();
    client.advancedAtMs = performance.now();
    return;
  }
  if (key === "u" || key === "backspace") return client.canUndo && client.undoStep();
  if (key === "e") return client.showMessage((await client.postJson("export_labels")).message);
  if (key === "s" && !state.is_annotation_only) {
    view.order = orders[(orders.indexOf(view.order) + 1) % orders.length];
    return client.showPage(view);
  }
  return view.handleKey(key, isShiftDown);
}

// A decision applies only to the page that was displayed when its key was pressed. A confirmation that directly
// follows another is a double click or a repeated key: the reviewer cannot have checked the new page.
function enqueueKey(key, isShiftDown = false) {
  const pageId = getPageId(), pressedAtMs = performance.now();
  client.enqueue(() => {
    if (key === "enter" && pressedAtMs - client.advancedAtMs < MIN_DISPLAY_MS) {
      return client.showMessage("Not confirmed: this page had only just appeared. Check it, then confirm.");
    }
    const isDecision = DECISION_KEYS.test(key) || (client.view === thumbnailView && /^[1-9]$/.test(key));
    return (!isDecision || pageId === getPageId()) && handleKey(key, isShiftDown);
  });
}

// The stack is in storage only while no page is loaded: a reload keeps it, and a duplicated tab does not inherit it.
function restoreUndoStack(reviewId) {
  const storageKey = `undo-stack-${reviewId}`;
  client.undoStack = JSON.parse(sessionStorage.getItem(storageKey)) ?? [];
  sessionStorage.removeItem(storageKey);
  addEventListener("pagehide", () => sessionStorage.setItem(storageKey, JSON.stringify(client.undoStack)));
  addEventListener("pageshow", () => sessionStorage.removeItem(storageKey));
}

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isUndo = key === "z" && (event.ctrlKey || event.metaKey);
  if (event.target === speciesInput) return key === "escape" && speciesInput.blur();
  if (event.target.matches("button:focus-visible") && ["enter", " "].includes(key)) return;
  if (!isUndo && (event.ctrlKey || event.metaKey || event.altKey || /^(tab|f\d+)$/.test(key))) return;
  event.preventDefault();
  if (key === "/") speciesInput.focus();
  else if (!event.repeat || key.startsWith("arrow")) enqueueKey(isUndo ? "u" : key, event.shiftKey);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (event.detail) button?.blur(); // so that Enter and Space do not activate the button again
  if (button?.dataset.key) enqueueKey(button.dataset.key);
});

$("#new-species").addEventListener("submit", (event) => {
  event.preventDefault();
  const name = speciesInput.value.normalize("NFKC").trim().replace(/\s+/g, " ");
  speciesInput.value = "";
  speciesInput.blur();
  if (name && findSpeciesIndex(client.speciesNames, name) < 0) client.newSpeciesNames.push(name);
  client.renderSpecies();
  if (name) frameView.selectSpecies(findSpeciesIndex(client.speciesNames, name));
  client.showMessage("");
});

client.enqueue(async () => {
  const state = await client.getJson("state"), { thumbnails, frames } = state.remaining_counts;
  restoreUndoStack(state.review_id);
  if (state.is_annotation_only) frameView.order = "all";
  await client.showPage(state.is_annotation_only || (!thumbnails && frames) ? frameView : thumbnailView);
  if (!client.speciesNames.length) speciesInput.focus();
});
