"use strict";

// The state that the thumbnail view and the frame view share, and their requests to the server.
const client = {
  view: null,
  state: null,
  speciesNames: [],
  newSpeciesNames: [], // typed by the reviewer, and not yet in a decision
  selectedSpecies: 0,
  undoStack: [], // this tab's steps, each with the page on which it was made
  advancedAtMs: -Infinity, // when a confirmation last displayed the next page
  queue: Promise.resolve(),
  pendingCount: 0,

  // Tasks run one at a time and in order, so that fast input never acts on a page that is being replaced.
  enqueue(task) {
    document.body.ariaBusy = ++this.pendingCount > 0;
    this.queue = this.queue.then(task).catch((error) => this.showMessage(error.message, true))
      .finally(() => (document.body.ariaBusy = --this.pendingCount > 0));
  },

  async request(path, options = {}) {
    const headers = { ...options.headers, ...(this.state && { "X-Review-Id": this.state.review_id }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("Not stored: edgecount review is no longer running. Earlier decisions are stored.");
    });
    if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
    return response;
  },

  async getJson(endpoint, query = {}) {
    const parameters = Object.entries(query).filter(([, value]) => value !== undefined);
    return (await this.request(`api/${endpoint}?${new URLSearchParams(parameters)}`)).json();
  },

  async postJson(endpoint, body = {}) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    return (await this.request(`api/${endpoint}`, options)).json();
  },

  async sendCommand(command, body, pageOffset = 0) {
    const { step, message } = await this.postJson(command, body), { index, page_count: pageCount } = this.view.page;
    if (step) this.undoStack.push({ step, viewName: this.view.name, order: this.view.order, pageIndex: index });
    await this.showPage(this.view, index + pageOffset);
    if (message) this.showMessage(message);
    else if (index + pageOffset >= pageCount) this.showMessage("That was the last page.");
  },

  get canUndo() { return this.undoStack.length > 0 || this.state.can_undo_earlier_session; },

  async undoStep() {
    const { message } = await this.postJson("undo_step", { step: this.undoStack.at(-1)?.step });
    const { viewName = this.view.name, order = this.view.order, pageIndex = this.view.page.index } = this.undoStack.pop() ?? {};
    await this.showPage(Object.assign(viewName === "thumbnails" ? thumbnailView : frameView, { order }), pageIndex);
    this.showMessage(message ?? "Undone.");
  },

  async showPage(view, index) {
    const [state, page] = await Promise.all([this.getJson("state"), this.getJson(view.name, { order: view.order, index })]);
    Object.assign(this, { state, view });
    this.showMessage("");
    const classNames = [view.name, state.is_annotation_only && "annotation-only", state.has_census && "census"];
    document.body.className = classNames.filter(Boolean).join(" ");
    $("#name").textContent = document.title = state.name;
    $("#order span").textContent = view.orderLabels[view.order];
    $("#undo").disabled = !this.canUndo;
    $("#position").textContent = `${Math.min(page.index + 1, page.page_count)} of ${formatCount(page.page_count)}`;
    for (const name of ["thumbnails", "frames"]) $(`#show-${name}`).ariaPressed = name === view.name;
    this.renderSpecies();
    this.renderMetrics();
    await view.render(page);
  },

  renderSpecies() {
    const storedNames = this.state.species_names, selectedName = this.speciesNames[this.selectedSpecies];
    this.speciesNames = [...storedNames, ...this.newSpeciesNames.filter((name) => findSpeciesIndex(storedNames, name) < 0)];
    this.selectedSpecies = Math.max(0, this.speciesNames.indexOf(selectedName));
    $("#species").replaceChildren(...this.speciesNames.map((name, index) => {
      const swatch = createElement("i"), shortcut = index < 9 ? [" ", createElement("kbd", {}, `${index + 1}`)] : [];
      swatch.style.background = getSpeciesColour(index);
      const ariaPressed = this.view.name === "frames" && index === this.selectedSpecies;
      const onclick = () => this.enqueue(() => this.view.selectSpecies(index));
      return createElement("button", { ariaPressed, onclick }, swatch, name, ...shortcut);
    }));
  },

  renderMetrics() {
    const { species_metrics: speciesMetrics, status_text: statusText, remaining_counts: remainingCounts } = this.state;
    $("#metrics").replaceChildren(...Object.entries(speciesMetrics).map(([name, metrics]) => createElement(
      "p", {}, createElement("b", {}, name), `: ${formatCount(metrics.model_count)} before review`,
      ...metrics.lines.flatMap((line) => [createElement("br"), line]),
    )));
    const isOnlyOtherViewLeft = !remainingCounts[this.view.name] && (remainingCounts.thumbnails || remainingCounts.frames);
    const hint = this.view.name === "thumbnails" ? " Press F for the frames." : " Press G for the pictures.";
    $("#status").textContent = statusText + (isOnlyOtherViewLeft ? hint : "");
  },

  showMessage(textContent, isError = false) {
    Object.assign($("#message"), { textContent, className: isError ? "error" : "" });
  },
};

const findSpeciesIndex = (names, name) => names.findIndex((other) => other.toLowerCase() === name.toLowerCase());

// An LRU cache, which lets a view prefetch its next page. `get` resolves to an image, or to the Error of a failed load.
class ImageCache {
  constructor(route, maxSize) { Object.assign(this, { route, maxSize, entries: new Map() }); }

  get(id) {
    const image = this.entries.get(id) ?? this.load(id);
    this.entries.delete(id);
    this.entries.set(id, image);
    if (this.entries.size > this.maxSize) this.entries.delete(this.entries.keys().next().value);
    return image;
  }

  async load(id) {
    try {
      const blob = await (await client.request(`${this.route}/${id}.jpg`)).blob();
      const image = createElement("img", { src: URL.createObjectURL(blob), alt: "" });
      await new Promise((onload, onerror) => Object.assign(image, { onload, onerror }));
      URL.revokeObjectURL(image.src);
      return image;
    } catch (error) {
      this.entries.delete(id);
      return new Error(error.message ?? "The browser cannot decode this image.");
    }
  }
}
