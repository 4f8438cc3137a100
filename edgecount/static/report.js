"use strict";

// The report's map. Coordinates are base64-encoded float32 pairs, relative to the cross at the origin.
function decodeCoordinates(base64) {
  const binary = atob(base64), bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Float32Array(bytes.buffer);
}

const mapData = JSON.parse(document.getElementById("map-data").textContent);
const layers = [
  { ...mapData.coverage, fill: "#dfe9d8" },
  { ...mapData.gaps, fill: "#f5b79a" },
  { ...mapData.trajectory, stroke: "#56616a" },
  { ...mapData.unobserved_trajectory, stroke: "#d5300a", widthPx: 2.5 },
  { ...mapData.boundaries, stroke: "#000", widthPx: 1.5, dashPx: [6, 4] },
].map((layer) => ({ ...layer, xy: decodeCoordinates(layer.xy) }));
for (const layer of layers) layer.path = buildPath(layer.xy, layer.lengths);
// The rarest species is drawn last, on top.
const speciesPoints = mapData.animals.map((xy, index) => ({ xy: decodeCoordinates(xy), colour: mapData.colours[index] }))
  .sort((first, second) => second.xy.length - first.xy.length);

const viewport = new Viewport(document.getElementById("map"), (context) => {
  drawMap(context, viewport, layers);
  let pointCount = 0;
  for (const { xy, colour } of speciesPoints) pointCount += drawMapPoints(context, viewport, xy, colour);
  viewport.canvas.ariaLabel = `Map with ${pointCount} points in view`;
  const [originX, originY] = viewport.toScreen(0, 0);
  context.fillStyle = "#000";
  context.fillRect(originX - 7, originY - 1, 14, 2);
  context.fillRect(originX - 1, originY - 7, 2, 14);
});
viewport.enableGestures({ isCtrlRequiredForWheel: true });
viewport.fit(computeBounds([...layers, ...speciesPoints].map(({ xy }) => xy)));
document.getElementById("zoom-in").onclick = () => viewport.zoom(2);
document.getElementById("zoom-out").onclick = () => viewport.zoom(0.5);
