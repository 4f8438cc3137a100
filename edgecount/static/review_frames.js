"use strict";

const MAX_HIT_RADIUS_PX = 14, MIN_HIT_RADIUS_PX = 4; // on the screen
const MARKER_STYLES = { // by annotation kind; the default is a solid ring in the colour of the species
  projected: { dash: [6, 4] },
  approximate: { colour: "#c8c8c8", shape: "box" },
  tentative: { colour: "#ffd600", dash: [2, 3] },
  added: { lineWidth: 3 },
};

// One frame with its annotations, in which the reviewer adds missed animals.
const frameView = {
  name: "frames",
  order: "sample",
  orderLabels: { sample: "Random sample", all: "Every frame" },
  cache: new ImageCache("frames", 3),
  page: null,
  image: null,
  areMarkersHidden: false,
  sweepIndex: -1,
  dragBox: null,
  isRepeatedClick: false,

  async render(page) {
    const isNewPage = page.frame_index !== this.page?.frame_index || page.part !== this.page?.part;
    const image = await this.cache.get(page.frame_index);
    Object.assign(this, { page, image });
    this.cache.get(page.prefetch_frame_index);
    $("#confirm span").textContent = page.is_searched ? "✓ Searched" : "All are marked";
    Object.assign(viewport.canvas.dataset, { frame: page.frame_index, image: page.image_name });
    if (isNewPage) this.resetView();
    viewport.redraw();
    if (image instanceof Error) client.showMessage(image.message, true);
    else if (!client.speciesNames.length) client.showMessage("Type a species name first, and press Enter.");
  },

  resetView() {
    const [left, top, right, bottom] = this.page.box, margin = this.isPartial ? 2 * this.page.animal_px : 0;
    Object.assign(this, { sweepIndex: -1, areMarkersHidden: false });
    viewport.fit([left - margin, top - margin, right + margin, bottom + margin]);
  },

  get isPartial() { return `${this.page.box}` !== `${[0, 0, ...this.page.size_wh]}`; },

  centreOn(x, y, scale = Math.max(viewport.fitScale, 40 / this.page.animal_px)) {
    Object.assign(viewport, { x, y, scale }).pan(0, 0);
  },

  // Steps through the frame one screen at a time, at a scale where an animal is 20 pixels long.
  advanceSweep() {
    const [left, top, right, bottom] = this.page.box, scale = Math.max(viewport.fitScale, 20 / this.page.animal_px);
    const [columns, rows] = [right - left, bottom - top].map((side, axis) => Math.ceil(side * scale / viewport.size[axis]));
    if (++this.sweepIndex >= columns * rows) return this.resetView(), client.showMessage("");
    const column = this.sweepIndex % columns, row = Math.floor(this.sweepIndex / columns);
    this.centreOn(left + (column + 0.5) * (right - left) / columns, top + (row + 0.5) * (bottom - top) / rows, 0.95 * scale);
    client.showMessage(`Screen ${this.sweepIndex + 1} of ${columns * rows}`);
  },

  draw(context) {
    if (!this.page || this.image instanceof Error) return;
    const { page } = this, [width, height] = viewport.size;
    const toScreenRect = ([left, top, right, bottom]) =>
      [...viewport.toScreen(left, top), (right - left) * viewport.scale, (bottom - top) * viewport.scale];
    context.imageSmoothingQuality = "high";
    context.drawImage(this.image, ...toScreenRect([0, 0, ...page.size_wh]));
    if (!this.areMarkersHidden) page.annotations.forEach((annotation) => this.drawAnnotation(context, annotation, width, height));
    const mask = new Path2D();
    mask.rect(0, 0, width, height);
    mask.rect(...toScreenRect(page.box));
    context.fillStyle = "#191d21b0";
    context.fill(mask, "evenodd");
    context.setLineDash([]);
    for (const [strokeStyle, lineWidth] of [["#000", 3], ["#fff", 1]]) {
      Object.assign(context, { strokeStyle, lineWidth });
      if (this.dragBox) context.strokeRect(...toScreenRect(this.dragBox));
      context.stroke(new Path2D(`M${width / 2} ${height / 2} m-14 0 h9 m10 0 h9 m-14 -14 v9 m0 10 v9`));
    }
    const caption = `${page.image_name}, frame ${page.frame_index}${this.isPartial ? ": search the bright part" : ""}`;
    context.font = "13px system-ui";
    context.fillRect(0, 0, context.measureText(caption).width + 16, 24);
    context.fillStyle = "#fff";
    context.fillText(caption, 8, 16);
  },

  drawAnnotation(context, { kind, xy, wh, species }, width, height) {
    const [x, y] = viewport.toScreen(...xy), radius = Math.max(3, 0.6 * this.page.animal_px * viewport.scale);
    const [halfWidth, halfHeight] = wh?.map((side) => side * viewport.scale / 2) ?? [radius, radius];
    if (x < -halfWidth || y < -halfHeight || x > width + halfWidth || y > height + halfHeight) return;
    drawMarker(context, x, y, {
      shape: wh ? "box" : "ring", halfWidth, halfHeight, colour: getSpeciesColour(species), lineWidth: 1.5, ...MARKER_STYLES[kind],
      ...(species === REJECTED && { shape: "cross", halfWidth: 0.7 * radius, halfHeight: 0.7 * radius, colour: "#ff3b1f" }),
    });
  },

  findAnnotation(xy) {
    const { scale } = viewport, getOffset = (annotation) => getDistance(annotation.xy, xy);
    const radius = Math.max(Math.min(0.4 * this.page.animal_px, MAX_HIT_RADIUS_PX / scale), MIN_HIT_RADIUS_PX / scale);
    const candidates = this.page.annotations.filter((annotation) => getOffset(annotation) < radius);
    return candidates.sort((first, second) => getOffset(first) - getOffset(second))[0];
  },

  addAnimal(xy, extraFields = {}) {
    if (this.image instanceof Error) throw this.image;
    return client.sendCommand("add_animal", {
      frame_index: this.page.frame_index, xy, species: client.speciesNames[client.selectedSpecies] ?? "", ...extraFields,
      visible_addition_ids: this.page.annotations.filter((annotation) => annotation.is_addition).map(({ id }) => id),
      tolerance_px: MAX_HIT_RADIUS_PX / viewport.scale,
    });
  },

  sendVerdicts(annotations, species, preserve = null) {
    const verdicts = annotations.map(({ id }) => [id, client.speciesNames[species] ?? null]);
    return verdicts.length && client.sendCommand("set_verdicts", { verdicts, is_sampled: false, preserve });
  },

  relabel(annotations, preserve = null) {
    const [left, top, right, bottom] = this.page.box;
    const counted = annotations.filter((annotation) => ["detected", "projected"].includes(annotation?.kind))
      .filter(({ xy: [x, y] }) => x >= left && y >= top && x < right && y < bottom);
    return this.sendVerdicts(counted, client.selectedSpecies, preserve);
  },

  handleTap(xy) {
    if (this.image instanceof Error) throw this.image;
    const annotation = this.findAnnotation(xy);
    if (!annotation) return this.addAnimal(xy);
    if (annotation.kind === "added") return client.sendCommand("remove_addition", { addition_id: annotation.id });
    if (annotation.kind === "tentative") return this.addAnimal(annotation.xy, { detection_id: annotation.id });
    if (annotation.kind === "approximate") return client.showMessage("This animal is counted in another frame.");
    return this.sendVerdicts([annotation], annotation.species === REJECTED ? client.selectedSpecies : REJECTED);
  },

  selectSpecies(species) {
    client.selectedSpecies = species;
    client.renderSpecies();
  },

  confirmPage() {
    if (this.image instanceof Error) throw this.image;
    const { frame_index, part } = this.page;
    return client.sendCommand("mark_searched", { frame_index, part, is_sampled: this.order === "sample" }, 1);
  },

  handleKey(key, isShiftDown) {
    const direction = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] }[key];
    if (direction) return viewport.pan(...direction.map((sign) => sign * (isShiftDown ? 120 : 8)));
    if (key === " ") return this.handleTap([viewport.x, viewport.y]);
    if (key === "l" && isShiftDown) return this.relabel(this.page.annotations.filter(({ species }) => species >= 0), "rejected");
    if (key === "l") return this.relabel([this.findAnnotation([viewport.x, viewport.y])]);
    if (key === "h") this.areMarkersHidden = !this.areMarkersHidden;
    if (key === "0") this.resetView();
    if (key === "t") this.advanceSweep();
    if (["+", "=", "-"].includes(key)) viewport.zoom(key === "-" ? 1 / 1.5 : 1.5);
    viewport.redraw();
  },
};

const viewport = new Viewport($("#frame"), (context) => frameView.draw(context));
viewport.enableGestures({
  onTap(xy) {
    const frameIndex = frameView.page.frame_index;
    if (frameView.isRepeatedClick) return; // a double click would add an animal, then remove it
    client.enqueue(() => frameIndex === frameView.page.frame_index && frameView.handleTap(xy));
  },
});
viewport.canvas.addEventListener("mousedown", (event) => (frameView.isRepeatedClick = event.detail > 1));
viewport.canvas.addEventListener("pointerdown", (event) => {
  frameView.isRepeatedClick = false;
  if (!event.shiftKey) return;
  const corner = viewport.toWorld(event.offsetX, event.offsetY);
  viewport.canvas.setPointerCapture(event.pointerId);
  frameView.dragBox = [...corner, ...corner];
});
viewport.canvas.addEventListener("pointermove", (event) => {
  frameView.dragBox?.splice(2, 2, ...viewport.toWorld(event.offsetX, event.offsetY));
  if (frameView.dragBox) viewport.redraw();
});
viewport.canvas.addEventListener("pointerup", () => {
  if (!frameView.dragBox) return;
  const [left, top, right, bottom] = frameView.dragBox, wh = [Math.abs(right - left), Math.abs(bottom - top)];
  frameView.dragBox = null;
  client.enqueue(() => frameView.addAnimal([(left + right) / 2, (top + bottom) / 2], Math.min(...wh) >= 2 ? { wh } : {}));
});
