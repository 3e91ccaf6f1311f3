// Shows the view that the address names, and keeps it up to date.

const VIEWS = {
  run: ["Overview", overview],
  incident: ["Incidents", incidentView],
  layers: ["Layers", layersView],
  ranks: ["Ranks", ranksView],
  compare: ["Compare", compareView],
};
const LIVE_MS = 300;
const QUIET_MS = 2000;
const byId = (id) => document.getElementById(id);

let shown = null;
let lastStatus = null;
let timer = null;
let polls = 0;

function viewName() {
  return place.run ? (Object.hasOwn(VIEWS, place.view ?? "") ? place.view : "run") : "runs";
}

function showFrame(status) {
  const name = viewName();
  const tabs = Object.entries(VIEWS).map(([view, [words]], index) => {
    const count = view === "incident" && status?.incidents?.length;
    // An incident zooms in by itself, which must not keep the overview from following the run.
    const fields =
      name === "incident" && view === "run" ? { attempt: null, from: null, to: null } : {};
    const href = count ? incidentLink(status.incidents[0]) : linkTo(view, fields);
    const current = { href, title: `Key ${index + 1}`, ariaCurrent: view === name ? "page" : null };
    return h("a", current, words, count > 0 && tag(status.heading.level, count));
  });
  byId("tabs").hidden = name === "runs";
  fill(byId("tabs"), tabs);
  const progress =
    status?.state && `${counted(status.steps, "step")}, ${counted(status.ranks, "rank")}`;
  fill(
    byId("where"),
    place.run && [
      h("b", place.run),
      progress && [stateTag(status.state), h("span.hint", progress)],
    ],
  );
  const alarm = status?.incidents?.length ? "● " : "";
  document.title = `${alarm}${place.run ?? "Runs"} · smdebug_stream`;
}

function openView() {
  const key = JSON.stringify([viewName(), place.run]);
  if (shown?.key === key) return;
  if (shown?.run !== place.run) lastStatus = null;
  document.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  shown = { key, run: place.run, view: (VIEWS[viewName()]?.[1] ?? runsView)() };
  wholeSpan = null;
  byId("view").replaceChildren(h("p.note.waiting", "Loading…"));
}

function showStatus(status) {
  const { view } = shown;
  lastStatus = status;
  showFrame(status);
  if (status.problem) return fill(byId("view"), h("section.card", note(status.problem)));
  if (!view.element.isConnected) byId("view").replaceChildren(view.element);
  view.update?.(status);
  view.panels.forEach((panel) => panel.refresh(status));
  requestAnimationFrame(() => setTimeout(() => plotlyLoaded().catch(() => {}))); // a chart retries
}

/** Of polls that overlap, only the last one counts. */
async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  try {
    const status = await (shown.view.status?.() ?? ask("status"));
    if (turn !== polls) return;
    showStatus(status);
    byId("offline").hidden = true;
  } catch (error) {
    if (!(error instanceof Offline)) throw error;
    Object.assign(byId("offline"), { hidden: false, textContent: error.message });
  } finally {
    const isLoading = shown.view.panels?.some((panel) => panel.isBusy || !panel.shownFor);
    const isLively =
      !document.hidden && byId("offline").hidden && (lastStatus?.state === "running" || isLoading);
    if (turn === polls) timer = setTimeout(poll, isLively ? LIVE_MS : QUIET_MS);
  }
}

/** Whatever changes the address calls this, since `hashchange` may come after the next key. */
function followAddress() {
  if (shown && placeHash === location.hash) return;
  readPlace();
  openView();
  showFrame(lastStatus); // the tabs' links hold the zoom
  poll();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select"))
    return;
  const key = event.key === "=" ? "+" : event.key;
  const search = document.querySelector("input[type=search]");
  if (key in ZOOM_KEYS && wholeSpan) ZOOM_KEYS[key][2]();
  else if (key === "/" && search) search.focus();
  else if (/^[1-9]$/.test(key) && place.run) byId("tabs").children[key - 1]?.click();
  else return;
  event.preventDefault();
  followAddress();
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
  addEventListener("hashchange", followAddress);
  const { runs } = location.hash ? {} : await ask("runs").catch(() => ({}));
  if (runs?.length === 1 && !location.hash) {
    location.replace(`#${asQuery({ view: "run", run: runs[0] })}`);
  }
  followAddress();
}

start();
