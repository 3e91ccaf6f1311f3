// The views of several runs: the list of all, and two compared.

const LIST_MS = 5000;
const STATE_LEVELS = { running: "info", finished: "plain", silent: "warning" };

function stateTag(state) {
  return tag(STATE_LEVELS[state], state);
}

function runRow(name, summary) {
  const link = h("a", { href: `#${asQuery({ view: "run", run: name })}` }, name);
  if (!summary?.heading) {
    return h(
      "li",
      link,
      h("span"),
      h("span"),
      h("span"),
      h("span.note", summary?.problem ?? "Loading…"),
    );
  }
  const began = summary.began && new Date(1000 * summary.began);
  const { level, title } = summary.heading;
  return h(
    "li",
    link,
    h("span", stateTag(summary.state)),
    h("span.note", `${counted(summary.steps, "step")}, ${counted(summary.ranks, "rank")}`),
    h("span.note", began && began.toLocaleString([], { dateStyle: "medium", timeStyle: "short" })),
    h(`span.finding.${level}`, title),
  );
}

function runsView() {
  const summaries = new Map();
  const list = h("section.card", note("Loading…"));

  async function show({ runs, problem }) {
    if (!runs?.length) {
      const advice =
        "There is no run here yet. One shows as soon as `smdebug-stream run` begins it.";
      return fill(list, note(problem ?? advice));
    }
    const began = (name) => summaries.get(name)?.began ?? 0;
    const draw = () => {
      const newestFirst = [...runs].sort((one, other) => began(other) - began(one));
      fill(
        list,
        h(
          "ul.runs",
          newestFirst.map((name) => runRow(name, summaries.get(name))),
        ),
      );
    };
    draw();
    list.ariaBusy = "false";
    for (const run of runs) {
      if (!list.isConnected) return;
      summaries.set(run, await ask("summary", { run }));
      draw();
    }
  }

  return {
    element: h("div.stack", h("h1", "Runs"), list),
    panels: [new Panel("runs", {}, show, { follows: "round", element: list })],
    async status() {
      await ask("runs");
      return { round: Math.floor(Date.now() / LIST_MS) };
    },
  };
}

function compareView() {
  const [choice, verdict] = [h("span"), h("div", { role: "status" })];
  const zoom = zoomBar();
  const tolerance = h("input", {
    type: "number",
    min: 0,
    step: "any",
    placeholder: "exact",
    value: place.tolerance ?? "",
  });
  tolerance.onchange = () => go({ tolerance: tolerance.value });
  const charts = ["loss", "norm", "rate", "throughput"].map((chart) =>
    chartPanel(CHARTS[chart][0], "overlay", { chart }, CHARTS[chart][1], { follows: "stored" }),
  );
  const grid = h(
    "div.grid.pairs",
    { hidden: true },
    charts.map((panel) => panel.element),
  );
  const controls = h("div.toolbar", choice, h("label.control", h("span", "Tolerance"), tolerance));
  const view = { element: h("div.stack", controls, verdict, zoom, grid) };
  zoom.hidden = true;

  const others = new Panel(
    "runs",
    {},
    ({ runs = [] }) => {
      const names = runs.filter((name) => name !== place.run);
      const choices = Object.fromEntries([
        ["", "choose a run…"],
        ...names.map((name) => [name, name]),
      ]);
      fill(
        choice,
        menu("Compare with", choices, place.other ?? "", (other) => go({ other })),
      );
      if (place.other) return;
      const advice = names.length
        ? "Choose a second run. Their curves are overlaid, and the first difference is marked."
        : "There is no other run. Give `smdebug-stream ui` a second one, or a folder of runs.";
      fill(verdict, h("section.card", note(advice)));
    },
    { follows: "round", element: choice },
  );

  const difference = new Panel(
    "difference",
    {},
    (answer) => {
      const isPending = answer.level === "pending";
      const card = () =>
        h(
          `section.verdict.${isPending ? "info" : answer.level}`,
          h("h1", answer.title),
          answer.details.map(messageLine),
        );
      fill(verdict, answer.problem ? h("section.card", note(answer.problem)) : card());
      zoom.update(answer.span);
      grid.hidden = !answer.span;
      if (isPending) difference.fields = { round: Date.now() };
      charts.forEach((panel) => (panel.fields.basis = answer.basis));
    },
    { follows: "round", element: verdict },
  );

  // The other run may change while this one doesn't, so the verdict is asked for again and again.
  view.status = async () => ({
    ...(await ask("status")),
    round: Math.floor(Date.now() / QUIET_MS),
  });
  view.update = () => {
    view.panels = place.other ? [others, difference, ...charts] : [others];
    if (!place.other) grid.hidden = zoom.hidden = true;
  };
  return view;
}
