"use strict";

const SPECIES_COLOURS = ["#ff2d95", "#00e5ff", "#78ff00", "#ff6e00", "#aa5aff", "#ffffff"];
const getSpeciesColour = (species) => SPECIES_COLOURS[species % SPECIES_COLOURS.length];

// Strokes a "ring", "box" or "cross" centred on (x, y). All lengths are in the context's pixels.
function drawMarker(context, x, y, { shape = "ring", halfWidth, halfHeight = halfWidth, colour, lineWidth, dash = [] }) {
  Object.assign(context, { strokeStyle: colour, lineWidth });
  context.setLineDash(dash);
  context.beginPath();
  if (shape === "ring") context.arc(x, y, halfWidth, 0, 2 * Math.PI);
  else if (shape === "box") context.rect(x - halfWidth, y - halfHeight, 2 * halfWidth, 2 * halfHeight);
  else for (const offsetY of [-halfHeight, halfHeight]) {
    context.moveTo(x - halfWidth, y - offsetY);
    context.lineTo(x + halfWidth, y + offsetY);
  }
  context.stroke();
}
