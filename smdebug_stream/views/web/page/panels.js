// What the views in index.html are made of: panels that call the server, plots, and the zoom.

/** The elements in some HTML from the server, whose templates have escaped all users' text. */
function parse(html = "") {
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  return [...template.content.children];
}

/** Replaces an element's content, unless it is the same. The focus stays where it was. */
function fill(element, html) {
  if (html === element.innerHTML) {
    for (const option of element.querySelectorAll("option[selected]")) option.selected ||= true;
    return;
  }
  const controls = () => [...element.querySelectorAll("a, button, input, select, summary")];
  const focused = controls().indexOf(document.activeElement);
  element.innerHTML = html;
  controls()[focused]?.focus({ preventScroll: true });
}

/** Puts each part of an answer's HTML in its slot, by preference inside `near`. Returns the slots. */
function fillSlots(html, near = document) {
  return parse(html).map((part) => {
    const selector = `[data-slot="${part.dataset.slot}"]`;
    const slot = near.querySelector(selector) ?? document.querySelector(selector);
    if (slot) fill(slot, part.innerHTML);
    return slot;
  });
}

// Plotly holds up the page for a while as it starts, so it loads after the verdict is shown.
let plotly = null;
function plotlyLoaded() {
  const src = document.getElementById("plotly").href;
  return (plotly ??= new Promise((onload, fail) => {
    const onerror = ({ target }) => {
      target.remove();
      plotly = null;
      fail(new Offline());
    };
    const script = document.createElement("script");
    document.head.append(Object.assign(script, { src, onload, onerror }));
  }));
}

// A live run's server shares a host with the job, so a slow request is repeated only after this
// many times its duration.
const REST_FACTOR = 5;

/** Calls one of the server's endpoints, shows the answer, and calls again when that is stale. */
class Panel {
  /** What the shown answer depends on. It is null until there is a final answer. */
  shownFor = null;
  isBusy = false;

  constructor(element, view) {
    Object.assign(this, { element, view });
    this.message = element.querySelector(":scope > .message");
    this.body = element.querySelector(":scope > .body");
    if (element.matches(".chart")) this.plot = new Plot(element);
  }

  /** Sends one request at a time, so that requests never pile up behind a slow one. */
  async refresh() {
    const { ask: endpoint, fields = "{}", follows, every } = this.element.dataset;
    const round = every && Math.floor(Date.now() / every);
    const wanted = JSON.stringify([place, lastStatus[follows], round, this.view.basis]);
    if (this.isBusy || wanted === this.shownFor) return;
    const isNewPlace = this.shownPlace !== placeHash;
    const began = performance.now();
    if (!isNewPlace && began < this.restsUntil) return;
    this.isBusy = true;
    this.shownPlace = placeHash;
    this.element.ariaBusy = String(isNewPlace);
    try {
      const answer = await ask(endpoint, JSON.parse(fields));
      const isCostly = follows === "stored" && lastStatus?.state === "running";
      this.restsUntil = isCostly ? began + REST_FACTOR * (performance.now() - began) : 0;
      if (!this.element.isConnected) return;
      wholeSpan = answer.span ?? wholeSpan;
      this.view.basis = answer.basis ?? this.view.basis;
      await this.show(answer);
      this.shownFor = answer.is_pending ? null : wanted;
    } catch (error) {
      if (!(error instanceof Offline)) throw error;
      return;
    } finally {
      this.isBusy = false;
      this.element.ariaBusy = "false";
    }
    this.view.update();
  }

  async show({ html, figure, problem, message = problem }) {
    if (figure) await this.plot.ready();
    if (!this.element.isConnected) return;
    if (problem) this.slots?.forEach((slot) => slot?.replaceChildren()); // they are out of date
    this.slots = fillSlots(html, this.element);
    Object.assign(this.message, { textContent: message, hidden: !message });
    this.message.classList.remove("waiting");
    if (this.body) this.body.hidden = Boolean(message);
    if (figure) await this.plot.show(figure);
  }
}

/** The list of runs, newest first. It names them at once, and then asks about one at a time. */
class RunList extends Panel {
  rows = new Map();

  async show({ runs = [], html, problem, message }) {
    await super.show({ problem, message });
    parse(html).forEach((row, index) => {
      if (!this.rows.has(runs[index])) this.rows.set(runs[index], { row, began: 0 });
    });
    const draw = () => {
      const rows = runs.map((run) => this.rows.get(run)).sort((a, b) => b.began - a.began);
      fill(this.body, rows.map(({ row }) => row.outerHTML).join(""));
    };
    draw();
    this.element.ariaBusy = "false";
    for (const run of runs) {
      if (!this.element.isConnected) return;
      const { html, began, problem } = await ask("summary", { run });
      const [row = this.rows.get(run).row] = parse(html);
      if (problem) row.lastElementChild.textContent = problem;
      const style = { dateStyle: "medium", timeStyle: "short" };
      if (began) row.querySelector("time").append(new Date(1000 * began).toLocaleString([], style));
      this.rows.set(run, { row, began: began ?? 0 });
      draw();
    }
  }
}

/** The figure in a card. A drag across it zooms all charts, and a click opens a heat map's row. */
class Plot {
  constructor(card) {
    this.canvas = card.querySelector(".plot");
    const labels = card.querySelector(".labels")?.children;
    const openRow = (depth) =>
      labels[Math.floor(depth * labels.length)]?.querySelector("button.name, button.rank")?.click();
    this.canvas.onpointerdown = (down) => {
      this.isDragged = true;
      if (labels && down.button === 0 && down.target.matches(".nsewdrag")) ifClick(down, openRow);
    };
    onDoubleClick(this.canvas, ZOOM_KEYS[0]);
    this.canvas.redraw = () => this.figure && drawChart(this.canvas, this.figure);
  }

  /** Waits for Plotly to load, and for the end of a drag, which a redraw would break off. */
  async ready() {
    await plotlyLoaded();
    if (this.isDragged) await pointerLifted;
    this.isDragged = false;
  }

  async show(figure) {
    this.figure = figure;
    const isNew = !this.canvas.on;
    await drawChart(this.canvas, figure);
    if (!isNew) return;
    this.canvas.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"]);
    });
  }
}

/**
 * Calls `onClick` with how far down the click was, from 0 to 1, unless the press becomes a drag.
 * Plotly's own click event is lost if it comes before the hover label, or just after a redraw.
 */
function ifClick(down, onClick) {
  const area = down.target.getBoundingClientRect();
  const onUp = (up) => {
    const moved = Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY);
    if (moved <= CLICK_PIXELS) onClick((down.clientY - area.top) / area.height);
  };
  addEventListener("pointerup", onUp, { once: true });
  addEventListener("pointercancel", () => removeEventListener("pointerup", onUp), { once: true });
}

/** Resolves when the current press ends. A touch that becomes a scroll ends with `pointercancel`. */
let pointerLifted = null;
let onLift = null;
addEventListener(
  "pointerdown",
  () => (pointerLifted ??= new Promise((done) => (onLift = done))),
  true,
);
for (const type of ["pointerup", "pointercancel"]) {
  const lift = () => {
    onLift?.();
    pointerLifted = null;
  };
  addEventListener(type, lift, true);
}

// Zooming

/** The first and last step that the view could show. */
let wholeSpan = null;

function shownSpan() {
  const inside = (step) => Math.min(Math.max(step, wholeSpan.first), wholeSpan.last);
  const given = (field, otherwise) => (/^\d+$/.test(field) ? Number(field) : otherwise);
  return [inside(given(place.from, 0)), inside(given(place.to, Infinity))];
}

/** Shows these steps. A range that reaches the last step stays open, to follow a live run. */
function zoomTo(from, to) {
  if (!wholeSpan || Number.isNaN(from + to)) return;
  const first = Math.max(Math.round(from), 0);
  const last = Math.max(Math.round(to), first);
  go({ from: first > wholeSpan.first ? first : null, to: last < wholeSpan.last ? last : null });
}

function zoomBy(factor) {
  const [first, last] = shownSpan();
  const steps = Math.max(Math.round((last - first + 1) * factor), 1);
  const from = Math.round((first + last + 1 - steps) / 2);
  zoomTo(from, from + steps - 1);
}

function panBy(share) {
  const [first, last] = shownSpan();
  const wanted = Math.sign(share) * Math.ceil(Math.abs(share) * (last - first + 1));
  const by = Math.min(Math.max(wanted, wholeSpan.first - first), wholeSpan.last - last);
  zoomTo(first + by, last + by);
}

const ZOOM_KEYS = {
  "[": () => panBy(-0.5),
  "]": () => panBy(0.5),
  "-": () => zoomBy(2),
  "+": () => zoomBy(0.5),
  0: () => go({ from: null, to: null }),
};
