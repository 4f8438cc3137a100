"use strict";

// The maps of the report and the live page. Coordinates are flat [x0, y0, x1, y1, ...] arrays, in metres east and south.
const MAX_SCALE_BAR_PX = 160;

// Returns [left, top, right, bottom], or undefined if there are no points.
function computeBounds(xyArrays) {
  const bounds = [Infinity, Infinity, -Infinity, -Infinity];
  for (const xy of xyArrays) {
    xy.forEach((value, index) => {
      bounds[index % 2] = Math.min(bounds[index % 2], value);
      bounds[2 + (index % 2)] = Math.max(bounds[2 + (index % 2)], value);
    });
  }
  return bounds[0] < Infinity ? bounds : undefined;
}

// `vertexCounts` splits `xy` into consecutive polylines.
function buildPath(xy, vertexCounts = [xy.length / 2]) {
  const path = new Path2D();
  let index = 0;
  for (const count of vertexCounts) {
    for (let vertex = 0; vertex < count; vertex++, index += 2) path[vertex ? "lineTo" : "moveTo"](xy[index], xy[index + 1]);
  }
  return path;
}

// Draws each layer's `path` in order, with its `fill` colour or else its `stroke` colour, and updates the scale bar.
function drawMap(context, viewport, layers) {
  const { scale } = viewport;
  context.save();
  context.transform(scale, 0, 0, scale, ...viewport.toScreen(0, 0));
  for (const { path, fill, stroke, widthPx = 1, dashPx = [] } of layers) {
    Object.assign(context, { fillStyle: fill, strokeStyle: stroke, lineWidth: widthPx / scale, lineJoin: "round" });
    context.setLineDash(dashPx.map((length) => length / scale));
    context[fill ? "fill" : "stroke"](path);
  }
  context.restore();
  const maxLengthM = MAX_SCALE_BAR_PX / scale, powerOfTen = 10 ** Math.floor(Math.log10(maxLengthM));
  const lengthM = [5, 2, 1].map((factor) => factor * powerOfTen).find((length) => length <= maxLengthM);
  const scaleBar = document.getElementById("scale-bar");
  scaleBar.style.width = `${lengthM * scale}px`;
  scaleBar.textContent = lengthM < 1000 ? `${lengthM} m` : `${lengthM / 1000} km`;
}

// Draws the points that are in view, with smaller dots the more there are. Returns their number.
function drawMapPoints(context, viewport, xy, colour, maxDiameterPx = 6) {
  const [width, height] = viewport.size, [originX, originY] = viewport.toScreen(0, 0), screenXy = [];
  for (let index = 0; index < xy.length; index += 2) {
    const x = originX + xy[index] * viewport.scale, y = originY + xy[index + 1] * viewport.scale;
    if (x > 0 && y > 0 && x < width && y < height) screenXy.push(x, y);
  }
  const diameter = Math.max(1, Math.min(maxDiameterPx, 150 / Math.sqrt(screenXy.length / 2)));
  context.fillStyle = colour;
  for (let index = 0; index < screenXy.length; index += 2) {
    if (diameter < 2.5) {
      context.fillRect(screenXy[index] - diameter / 2, screenXy[index + 1] - diameter / 2, diameter, diameter);
    } else {
      context.beginPath();
      context.arc(screenXy[index], screenXy[index + 1], diameter / 2, 0, 2 * Math.PI);
      context.fill();
    }
  }
  return screenXy.length / 2;
}
