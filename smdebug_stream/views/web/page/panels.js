// The parts that views are made of: panels, plots and the zoom bar.

// Plotly holds up the page for a while as it starts, so it loads after the verdict is shown.
let plotly = null;
function plotlyLoaded() {
  const src = `plotly.js?${asQuery({ token })}`;
  return (plotly ??= new Promise((onload, fail) => {
    const onerror = ({ target }) => {
      target.remove();
      plotly = null;
      fail(new Offline());
    };
    document.head.append(h("script", { src, onload, onerror }));
  }));
}

// A live run's server shares a host with the job, so a slow request is repeated only after this
// many times its duration.
const REST_FACTOR = 5;

/** Calls one of the server's endpoints, shows the answer, and calls again when that is stale. */
class Panel {
  /** `follows` names the field of a run's status whose change makes the answer stale. */
  constructor(what, fields, show, { follows = "stored", element = h("div") } = {}) {
    Object.assign(this, { what, fields, show, follows, element });
    this.shownFor = null;
    this.isBusy = false;
  }

  /** One request at a time, so that requests never pile up behind a slow one. */
  async refresh(status) {
    this.status = status;
    const wanted = JSON.stringify([place, status?.[this.follows], this.fields]);
    if (this.isBusy || wanted === this.shownFor) return;
    const isNewPlace = this.shownPlace !== placeHash;
    const began = performance.now();
    if (!isNewPlace && began < this.restsUntil) return;
    this.isBusy = true;
    this.shownPlace = placeHash;
    this.element.ariaBusy = String(isNewPlace);
    try {
      const answer = await ask(this.what, this.fields);
      const isCostly = this.follows === "stored" && status?.state === "running";
      this.restsUntil = isCostly ? began + REST_FACTOR * (performance.now() - began) : 0;
      if (!this.element.isConnected) return;
      await this.show(answer);
      this.shownFor = wanted;
    } catch (error) {
      if (!(error instanceof Offline)) throw error;
      return;
    } finally {
      this.isBusy = false;
      this.element.ariaBusy = "false";
    }
    this.refresh(this.status);
  }
}

const CLICK_PIXELS = 4;

/**
 * An element that a figure is drawn in. Dragging across it zooms all charts.
 * `onClick` is told how far down a click was, from 0 to 1.
 */
class Plot {
  constructor(onClick) {
    this.canvas = h("div.plot");
    this.message = h("p.note.waiting", "Loading…");
    this.element = h("div.holder", this.canvas, this.message);
    this.canvas.onpointerdown = (down) => {
      this.isDragged = true;
      if (onClick && down.button === 0 && down.target.matches(".nsewdrag")) ifClick(down, onClick);
    };
    this.canvas.ondblclick = () => go({ from: null, to: null });
    this.canvas.redraw = () => this.figure && drawChart(this.canvas, this.figure);
  }

  async show(figure, otherwise) {
    if (figure) await plotlyLoaded();
    if (this.isDragged) {
      await pointerLifted;
      this.isDragged = false;
    }
    this.figure = figure;
    this.canvas.hidden = !figure;
    this.message.hidden = Boolean(figure);
    this.message.classList.remove("waiting");
    this.message.textContent = otherwise;
    if (!figure) return;
    const isNew = !this.canvas.on;
    await drawChart(this.canvas, figure);
    if (!isNew) return;
    this.canvas.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"]);
    });
  }
}

/** Plotly's own click is lost if it comes before the hover label, or just after a redraw. */
function ifClick(down, onClick) {
  const area = down.target.getBoundingClientRect();
  const onUp = (up) => {
    const moved = Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY);
    if (moved <= CLICK_PIXELS) onClick((down.clientY - area.top) / area.height);
  };
  addEventListener("pointerup", onUp, { once: true });
  addEventListener("pointercancel", () => removeEventListener("pointerup", onUp), { once: true });
}

/** A touch that becomes a scroll ends with `pointercancel`. */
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

/** A card with one chart. `fields` are laid over the address's. */
function chartPanel(title, what, fields, otherwise, options = {}) {
  const plot = new Plot();
  const [name, aside] = [h("span", title), h("small")];
  const element = h("section.card", h("h2", name, aside), options.controls, plot.element);
  const show = (answer) => {
    name.textContent = answer.title ?? title;
    aside.textContent = answer.aside ?? "";
    return plot.show(answer.figure, answer.problem ?? otherwise);
  };
  return new Panel(what, fields, show, { follows: options.follows ?? "version", element });
}

// Zooming

let wholeSpan = null;

function shownSpan() {
  const inside = (step) => Math.min(Math.max(step, wholeSpan.first), wholeSpan.last);
  return [inside(Number(place.from ?? 0)), inside(Number(place.to ?? Infinity))];
}

/** A view that reaches the last step follows a live run. */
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
  "[": ["←", "Earlier steps", () => panBy(-0.5)],
  "]": ["→", "Later steps", () => panBy(0.5)],
  "-": ["−", "Zoom out", () => zoomBy(2)],
  "+": ["+", "Zoom in", () => zoomBy(0.5)],
  0: ["All", "All steps", () => go({ from: null, to: null })],
};

/** The steps that all charts show, as fields and buttons. */
function zoomBar() {
  const change = () => zoomTo(from.valueAsNumber, to.valueAsNumber);
  const [from, to] = ["First step", "Last step"].map((ariaLabel) =>
    h("input", { type: "number", min: 0, ariaLabel, onchange: change }),
  );
  const buttons = Object.entries(ZOOM_KEYS).map(([key, [sign, words, onclick]]) =>
    h("button", { type: "button", ariaLabel: words, title: `${words} (${key})`, onclick }, sign),
  );
  const attempts = h("span");
  const steps = h("span.control", h("span", "Steps"), from, h("span", "to"), to);
  const hint = h("span.hint", "Drag across a chart to zoom.");
  const element = h(
    "div.toolbar",
    attempts,
    steps,
    h("span.buttons", buttons.slice(1), buttons[0]),
    hint,
  );
  element.update = (span, numbers = []) => {
    wholeSpan = span;
    element.hidden = !span;
    if (!span) return;
    [from, to].forEach((input, end) => {
      if (input !== document.activeElement) input.value = shownSpan()[end];
    });
    const choices = Object.fromEntries(numbers.map((number) => [number, number]));
    const choose = (attempt) => go({ attempt, from: null, to: null });
    fill(attempts, numbers.length > 1 && menu("Attempt", choices, span.attempt, choose));
  };
  return element;
}
