// A run's first view, and an incident's. A view has an `element`, `panels`, and may `update`.

const STEPS_AROUND_AN_INCIDENT = 40;

function particulars(incident) {
  const facts = Object.entries(incident.particulars);
  return h("dl", facts.map(([label, value]) => h("div", h("dt", label), h("dd", value))));
}

function incidentLink(incident) {
  const from = Math.max(incident.step - STEPS_AROUND_AN_INCIDENT, 0);
  const to = incident.step + STEPS_AROUND_AN_INCIDENT / 4;
  return linkTo("incident", { incident: incident.id, attempt: incident.attempt, from, to });
}

function verdictCard({ heading, incidents }) {
  const [worst] = incidents;
  return h(
    `section.verdict.${heading.level}`,
    h("h1", heading.title),
    worst && [particulars(worst), worst.details.map(messageLine)],
    heading.caveats.map((line) => h("p.caveat", line)),
    worst && h("p.aside", h("a", { href: incidentLink(worst) }, "See the whole story"), ` · ${heading.aside}`),
  );
}

function messageList(title, messages) {
  const items = messages.map((each) => {
    const words = each.id ? h("a", { href: incidentLink(each) }, each.title) : each.title;
    const advice = !each.id && each.details.map((line) => h("p.note", line));
    return h("li", tag(each.level, each.rule), h("div", words, advice));
  });
  return items.length > 0 && h("section.card", h("h2", title), h("ul.messages", items));
}

function accountPanel() {
  const [time, checks] = [h("div", note("Loading…")), h("ul.checks")];
  const whole = h("small");
  const element = h("section.card", h("h2", "Where the time went", whole), time);
  const panel = new Panel("account", {}, show, { element });
  panel.checks = h("details.card", h("summary", "What was checked"), checks);

  function show(answer) {
    const rows = (answer.shares ?? []).map(({ part, time, share, is_training }) => {
      const bar = h(`div.share.${is_training ? "fine" : "lost"}`);
      bar.style.width = `${100 * share}%`;
      return h("tr", h("td", part), h("td.number", time), h("td.number", `${Math.round(100 * share)}%`), h("td", bar));
    });
    whole.textContent = rows.length ? `${answer.whole} in all` : "";
    const nothing = note(answer.problem ?? "No time has been accounted for.");
    fill(time, rows.length ? [h("table.shares", rows), answer.advice.map(note)] : nothing);
    fill(checks, (answer.checks ?? []).map((line) => h("li", line)));
  }
  return panel;
}

const CHARTS = {
  loss: ["Loss", "No loss was recorded."],
  norm: ["Gradient norm", "No gradients were recorded."],
  rate: ["Learning rate", "The training loop doesn't show it."],
  throughput: ["Throughput", "No step times were recorded."],
  phases: ["A step's time", "No phases were recorded."],
};

function overview() {
  const [verdict, others, remarks] = [h("div", { role: "status" }), h("div"), h("div")];
  const zoom = zoomBar();
  const charts = Object.entries(CHARTS).map(([chart, [title, otherwise]]) =>
    chartPanel(title, "chart", { chart }, otherwise),
  );
  const account = accountPanel();
  const panels = [...charts, account];
  const grid = h("div.grid", panels.map((panel) => panel.element));
  return {
    element: h("div.stack", verdict, others, zoom, grid, remarks, account.checks),
    panels,
    update(status) {
      fill(verdict, verdictCard(status));
      fill(others, messageList("Other incidents", status.incidents.slice(1)));
      fill(remarks, messageList("Remarks", status.remarks));
      zoom.update(status.span, status.attempts);
      grid.hidden = !status.span;
    },
  };
}

function incidentView() {
  const [head, sections, others] = [h("div", note("Loading…")), h("div.stack"), h("div")];
  const details = h("div.stack");
  const zoom = zoomBar();
  const tensor = chartPanel("", "tensor", {}, "Nothing is stored of it in these steps.", { follows: "stored" });
  const charts = ["loss", "phases"].map((chart) => chartPanel(CHARTS[chart][0], "chart", { chart }, CHARTS[chart][1]));
  const grid = h("div.grid", tensor.element, charts.map((panel) => panel.element));
  const view = { element: h("div.stack", head, sections, zoom, grid, details, others) };
  tensor.element.hidden = true;

  function show(story) {
    if (story.problem) return fill(head, h("section.card", note(story.problem)));
    const across = { tensor: story.tensor, search: null };
    const links = [
      story.tensor && h("a", { href: linkTo("layers", across) }, "See it among the layers"),
      h("a", { href: linkTo("ranks", { quantity: story.tensor ? "loss" : story.phase }) }, "See all ranks"),
    ];
    const lines = story.details.map(messageLine);
    const body = [particulars(story), lines, h("p.aside.links", links)];
    fill(head, h(`section.verdict.${story.level}`, tag(story.level, story.rule), h("h1", story.title), body));
    const told = story.sections.map(({ title, text }) => h("section.card", h("h2", title), h("pre", { tabIndex: 0 }, text)));
    fill(sections, told.slice(0, 1));
    fill(details, told.slice(1));
    const hasTensor = Boolean(story.tensor) && story.tensor !== "losses/loss";
    tensor.element.hidden = !hasTensor;
    charts[1].element.hidden = hasTensor;
    tensor.fields = { tensor: story.tensor };
    view.panels = [panel, ...charts, ...(hasTensor ? [tensor] : [])];
  }

  const panel = new Panel("incident", {}, show, { element: head });
  view.panels = [panel, ...charts];
  view.update = (status) => {
    zoom.update(status.span, status.attempts);
    const shown = place.incident ?? status.incidents[0]?.id;
    fill(others, messageList("Other incidents", status.incidents.filter((each) => each.id !== shown)));
  };
  return view;
}
