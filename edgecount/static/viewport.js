"use strict";

const MAX_TAP_DISTANCE_PX = 6, MAX_SCALE = 40;
const getDistance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);

// A canvas that pans and zooms over world coordinates (y down). `draw` receives a 2D context in CSS pixels.
// (x, y) is the world position of the canvas centre, and `scale` is in CSS pixels per world unit.
class Viewport {
  constructor(canvas, draw, { fitFraction = 0.96 } = {}) {
    Object.assign(this, { canvas, draw, fitFraction, x: 0, y: 0, scale: 1, bounds: [0, 0, 1, 1] });
    new ResizeObserver(() => (this.hasMoved ? this.redraw() : this.fit())).observe(canvas);
  }

  // Enables drag, pinch and wheel input. `onTap` receives world coordinates.
  enableGestures({ isCtrlRequiredForWheel = false, onTap = () => {} } = {}) {
    const { canvas } = this, pointers = new Map();
    let dragDistancePx = 0;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button || event.shiftKey) return;
      canvas.setPointerCapture(event.pointerId);
      dragDistancePx = pointers.size ? Infinity : 0;
      pointers.set(event.pointerId, [event.offsetX, event.offsetY]);
    });
    canvas.addEventListener("pointermove", (event) => {
      const previousXy = pointers.get(event.pointerId), xy = [event.offsetX, event.offsetY];
      if (!previousXy) return;
      const otherXy = [...pointers.values()].find((pointerXy) => pointerXy !== previousXy);
      pointers.set(event.pointerId, xy);
      dragDistancePx += getDistance(previousXy, xy);
      if (otherXy) this.zoom(getDistance(xy, otherXy) / (getDistance(previousXy, otherXy) || 1), otherXy);
      else this.pan(previousXy[0] - xy[0], previousXy[1] - xy[1]);
    });
    canvas.addEventListener("pointerup", ({ pointerId, offsetX, offsetY }) => {
      if (pointers.delete(pointerId) && dragDistancePx < MAX_TAP_DISTANCE_PX) onTap(this.toWorld(offsetX, offsetY));
    });
    canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
    canvas.addEventListener("wheel", (event) => {
      if (isCtrlRequiredForWheel && !event.ctrlKey) return;
      event.preventDefault();
      this.zoom(2 ** -Math.max(-0.5, Math.min(0.5, event.deltaY / 150)), [event.offsetX, event.offsetY]);
    }, { passive: false });
  }

  get size() { return [this.canvas.clientWidth, this.canvas.clientHeight]; }

  toScreen(x, y) {
    const [width, height] = this.size;
    return [(x - this.x) * this.scale + width / 2, (y - this.y) * this.scale + height / 2];
  }

  toWorld(x, y) {
    const [width, height] = this.size;
    return [(x - width / 2) / this.scale + this.x, (y - height / 2) / this.scale + this.y];
  }

  fit(bounds = this.bounds) {
    const [left, top, right, bottom] = bounds, [width, height] = this.size;
    const scale = this.fitFraction * Math.min(width / (right - left || 1), height / (bottom - top || 1)) || 1;
    Object.assign(this, { bounds, x: (left + right) / 2, y: (top + bottom) / 2, scale, fitScale: scale, hasMoved: false });
    this.redraw();
  }

  pan(rightPx, downPx) {
    Object.assign(this, { x: this.x + rightPx / this.scale, y: this.y + downPx / this.scale, hasMoved: true });
    this.redraw();
  }

  zoom(factor, screenXy = this.size.map((side) => side / 2)) {
    const worldXy = this.toWorld(...screenXy);
    this.scale = Math.max(this.fitScale / 4, Math.min(Math.max(MAX_SCALE, this.fitScale), this.scale * factor));
    const [x, y] = this.toScreen(...worldXy);
    this.pan(x - screenXy[0], y - screenXy[1]);
  }

  redraw() {
    this.animationFrameId ??= requestAnimationFrame(() => {
      this.animationFrameId = null;
      [this.canvas.width, this.canvas.height] = this.size.map((side) => Math.round(side * devicePixelRatio));
      const context = this.canvas.getContext("2d");
      context.scale(devicePixelRatio, devicePixelRatio);
      this.draw(context);
    });
  }
}
