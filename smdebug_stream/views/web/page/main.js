// Shows the view that the address names, and keeps it up to date.

const LIVE_MS = 300;
const QUIET_MS = 2000;
const TYPING_MS = 200;
const byId = (id) => document.getElementById(id);

let shown = null;
let lastStatus = null;
let timer = null;
let typingTimer = null;
let polls = 0;

/** One of the <template> elements in index.html, with a Panel for each part that asks the server. */
class View {
  constructor(name) {
    this.name = name;
    this.element = Object.assign(document.createElement("div"), { className: "stack" });
    this.element.append(document.importNode(byId(`view-${name}`).content, true));
    this.allPanels = this.find("[data-ask]").map(
      (element) => new (name === "runs" ? RunList : Panel)(element, this),
    );
  }

  find(selector) {
    return [...this.element.querySelectorAll(selector)];
  }

  get panels() {
    return this.allPanels.filter((panel) => !panel.element.closest("[hidden]"));
  }

  update() {
    const known = { ...place, ...lastStatus?.has, span: wholeSpan };
    this.find("[data-needs]").forEach((each) => (each.hidden = !known[each.dataset.needs]));
    // Every field is drawn from the address. Only what is being typed outlasts a live run's update.
    const isNewPlace = this.shownPlace !== placeHash;
    this.shownPlace = placeHash;
    for (const input of this.find("input")) {
      const value = input.name ? place[input.name] : wholeSpan && shownSpan()[input.dataset.end];
      const text = String(value ?? "");
      if (isNewPlace) input.isEdited = false;
      if (!input.isEdited && input.value !== text) input.value = text;
    }
    if (this.element.isConnected) this.panels.forEach((panel) => panel.refresh());
  }
}

function showFrame() {
  const { name } = shown.view;
  const worst = lastStatus?.incidents?.[0];
  if (!lastStatus?.state) {
    byId("ignored").textContent = "";
    byId("where").textContent = place.run ?? "";
    byId("count").textContent = "";
  }
  byId("tabs").hidden = name === "runs";
  for (const tab of byId("tabs").children) {
    const { view } = tab.dataset;
    // An incident zooms in by itself, which must not keep the overview from following the run.
    const fields =
      name === "incident" && view === "run" ? { attempt: null, from: null, to: null } : {};
    const chosen = lastStatus?.incidents?.find(({ id }) => id === place.incident) ?? worst;
    tab.href = view === "incident" && chosen ? chosen.link : linkTo(view, fields);
    tab.ariaCurrent = view === name ? "page" : null;
  }
  document.title = `${worst ? "● " : ""}${place.run ?? "Runs"} · smdebug_stream`;
}

function showNote(text, className) {
  const note = Object.assign(document.createElement("p"), { textContent: text, className });
  byId("view").replaceChildren(note);
}

function openView() {
  const isTab = [...byId("tabs").children].some((tab) => tab.dataset.view === place.view);
  const name = place.run ? (isTab ? place.view : "run") : "runs";
  if (shown?.view.name === name && shown.run === place.run) return;
  if (shown?.run !== place.run) lastStatus = null;
  document.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  shown = { run: place.run, view: new View(name) };
  wholeSpan = null;
  showNote("Loading…", "note waiting");
}

function showStatus(status) {
  const { view } = shown;
  lastStatus = status;
  showFrame();
  if (status.problem) return showNote(status.problem, "note card");
  if (!view.element.isConnected) byId("view").replaceChildren(view.element);
  if (place.run) fillSlots(status.html);
  if (view.name !== "compare") wholeSpan = status.span; // a comparison has its own, of both runs
  view.update();
  requestAnimationFrame(() => setTimeout(() => plotlyLoaded().catch(() => {}))); // a chart retries
}

/** Fetches the run's status, again and again. Of polls that overlap, only the last one counts. */
async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  try {
    const status = await ask(place.run ? "status" : "runs");
    if (turn !== polls) return;
    showStatus(status);
    byId("offline").hidden = true;
  } catch (error) {
    if (!(error instanceof Offline)) throw error;
    Object.assign(byId("offline"), { hidden: false, textContent: error.message });
  } finally {
    const isLoading = shown.view.panels.some((panel) => panel.isBusy || !panel.shownFor);
    const isLively =
      !document.hidden && byId("offline").hidden && (lastStatus?.state === "running" || isLoading);
    if (turn === polls) timer = setTimeout(poll, isLively ? LIVE_MS : QUIET_MS);
  }
}

/** Whatever changes the address calls this, since `hashchange` may come after the next key. */
function followAddress() {
  if (shown && placeHash === location.hash) return;
  clearTimeout(typingTimer);
  readPlace();
  openView();
  showFrame(); // the tabs' links hold the zoom
  shown.view.update();
  poll();
}

function onKey(event) {
  if (event.key === "Escape") event.target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  const key = event.key === "=" ? "+" : event.key;
  const search = document.querySelector("input[type=search]");
  if (key in ZOOM_KEYS && wholeSpan) ZOOM_KEYS[key]();
  else if (key === "/" && search) search.focus();
  else if (/^[1-9]$/.test(key) && place.run) byId("tabs").children[key - 1]?.click();
  else return;
  event.preventDefault();
  followAddress();
}

function onClick({ target }) {
  const { go: changes, fold, key, pick } = target.closest("button")?.dataset ?? {};
  if (changes) go(JSON.parse(changes));
  if (key) ZOOM_KEYS[key]();
  if (pick) {
    const picked = new Set((place.rank ?? "").split(/[, ]+/).filter(Boolean));
    if (!picked.delete(pick)) picked.add(pick);
    go({ rank: [...picked].join(",") });
  }
  if (fold) {
    const path = JSON.parse(fold);
    const toggled = new Set((place.toggled ?? "").split("\n").filter(Boolean));
    if (!toggled.delete(path)) toggled.add(path);
    go({ toggled: [...toggled].join("\n") }, { replace: true });
  }
}

/** A menu or field that has a name sets the address's field of that name. */
function onChange({ target }) {
  if (target.matches("input") && !target.isEdited) return; // the address has overtaken it
  if (target.dataset.end) {
    const ends = shownSpan().with(target.dataset.end, target.valueAsNumber);
    target.isEdited = false;
    zoomTo(...ends);
  } else if (target.type !== "search") {
    const resets = target.dataset.resets?.match(/\S+/g) ?? [];
    go({ [target.name]: target.value, ...Object.fromEntries(resets.map((name) => [name, null])) });
  }
}

function onInput({ target }) {
  target.isEdited = true;
  if (target.type !== "search") return;
  clearTimeout(typingTimer);
  const search = () => go({ [target.name]: target.value, page: null }, { replace: true });
  typingTimer = setTimeout(search, TYPING_MS);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
  document.querySelectorAll(".plot").forEach((plot) => plot.redraw());
}

async function start() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const follow = () =>
    setTheme(localStorage.getItem("theme") ?? (system.matches ? "dark" : "light"));
  system.onchange = follow;
  follow();
  byId("theme").onclick = () => {
    localStorage.setItem(
      "theme",
      document.documentElement.dataset.theme === "dark" ? "light" : "dark",
    );
    follow();
  };
  addEventListener("keydown", onKey);
  addEventListener("click", onClick);
  addEventListener("change", onChange);
  addEventListener("input", onInput);
  addEventListener("hashchange", followAddress);
  const { runs } = location.hash ? {} : await ask("runs").catch(() => ({}));
  if (runs?.length === 1 && !location.hash) {
    location.replace(`#${asQuery({ view: "run", run: runs[0] })}`);
  }
  followAddress();
}

start();
