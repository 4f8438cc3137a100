"use strict";

const REJECTED = -1; // as a species index

// A grid with one thumbnail per animal.
const thumbnailView = {
  name: "thumbnails",
  order: "sample",
  orderLabels: { sample: "Random sample", score_ascending: "Lowest score first", score_descending: "Highest score first" },
  cache: new ImageCache("thumbnails", 96),
  page: null,
  cursor: 0,

  async render(page) {
    if (page.items[0]?.detection_id !== this.page?.items[0]?.detection_id) {
      this.cursor = 0;
      $("#grid").replaceChildren();
    }
    this.page = page;
    this.images = await Promise.all(page.items.map((item) => this.cache.get(item.detection_id)));
    page.prefetch_ids.forEach((id) => this.cache.get(id));
    $("#confirm span").textContent = "Accept the rest";
    $("#grid").replaceChildren(...page.items.map((item, index) => this.createFigure(item, index)));
    this.moveCursor(0);
    if (!page.items.length) client.showMessage("Nothing was detected. Press F to search the frames.");
    const error = this.images.find((image) => image instanceof Error);
    if (error) client.showMessage(error.message, true);
  },

  createFigure(item, index) {
    const verdict = item.species === REJECTED ? "rejected" : item.species === item.model_species ? "accepted" : "relabelled";
    const prefix = { rejected: "✕ ", accepted: "✓ ", relabelled: "→ " }[verdict], image = this.images[index];
    const onclick = (event) => event.detail < 2 && client.enqueue(() => { // a double click would reject, then accept
      if (this.page.items[index]?.detection_id !== item.detection_id) return;
      this.cursor = index;
      return this.selectSpecies(this.toggledSpecies, 0);
    });
    const dots = item.higher_score_offsets.map(([x, y]) => {
      const dot = createElement("i");
      dot.style.translate = `calc(${x} * 100cqmax) calc(${y} * 100cqmax)`;
      return dot;
    });
    const figure = createElement(
      "figure", { className: item.is_decided ? verdict : "", onclick, title: `Score ${item.score.toFixed(2)}` },
      createElement("div", {}, image instanceof Error ? "No image" : image, ...dots),
      createElement("figcaption", {}, (item.is_decided ? prefix : "") + (client.speciesNames[item.species] ?? "no animal")),
    );
    figure.dataset.detection = item.detection_id;
    return figure;
  },

  get selectedItem() { return this.page.items[this.cursor]; },
  get toggledSpecies() { return this.selectedItem?.species === REJECTED ? this.selectedItem.model_species : REJECTED; },

  moveCursor(offset) {
    if (this.page.items[this.cursor + offset]) this.cursor += offset;
    [...$("#grid").children].forEach((figure, index) => figure.classList.toggle("selected", index === this.cursor));
  },

  // Stores `species` as the verdict on the selected thumbnail.
  async selectSpecies(species, cursorOffset = 1) {
    if (!this.selectedItem) return;
    if (this.images[this.cursor] instanceof Error) throw this.images[this.cursor];
    await this.sendVerdicts([[this.selectedItem.detection_id, client.speciesNames[species] ?? null]], 0);
    this.moveCursor(cursorOffset);
  },

  sendVerdicts(verdicts, pageOffset, preserve = null) {
    return client.sendCommand("set_verdicts", { verdicts, is_sampled: this.order === "sample", preserve }, pageOffset);
  },

  // A thumbnail that failed to load is not accepted.
  confirmPage() {
    const items = this.page.items.filter((item, index) => !item.is_decided && !(this.images[index] instanceof Error));
    if (!items.length) return client.showPage(this, this.page.index + 1);
    return this.sendVerdicts(items.map((item) => [item.detection_id, client.speciesNames[item.model_species]]), 1, "decided");
  },

  async showInFrame({ frame_page_index: pageIndex, xy }) {
    frameView.order = "all";
    await client.showPage(frameView, pageIndex);
    frameView.centreOn(...xy);
  },

  handleKey(key) {
    const columnCount = Number(getComputedStyle($("#grid")).getPropertyValue("--columns"));
    const offset = { arrowleft: -1, arrowright: 1, arrowup: -columnCount, arrowdown: columnCount }[key];
    if (offset) return this.moveCursor(offset);
    if (!this.selectedItem) return;
    const species = { a: this.selectedItem.model_species, r: REJECTED, x: REJECTED, delete: REJECTED, " ": this.toggledSpecies };
    if (key in species) return this.selectSpecies(species[key]);
    if (key === "o") return this.showInFrame(this.selectedItem);
  },
};
