// The Overview and Incidents tabs. A view is an object with an `element`, its `panels`, and
// optionally `update(status)`.

const STEPS_AROUND_AN_INCIDENT = 40;
const NOTHING_STORED = "Nothing is stored of it in these steps.";

function particulars(incident) {
  const facts = Object.entries(incident.particulars);
  return h(
    "dl",
    facts.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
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
    worst &&
      h(
        "p.aside",
        h("a", { href: incidentLink(worst) }, "See the whole story"),
        ` · ${heading.aside}`,
      ),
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
      return h(
        "tr",
        h("td", part),
        h("td.number", time),
        h("td.number", `${Math.round(100 * share)}%`),
        h("td", bar),
      );
    });
    whole.textContent = rows.length ? `${answer.whole} in all` : "";
    const nothing = note(answer.problem ?? "No time has been accounted for.");
    fill(time, rows.length ? [h("table.shares", rows), answer.advice.map(note)] : nothing);
    fill(
      checks,
      (answer.checks ?? []).map((line) => h("li", line)),
    );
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
  const grid = h(
    "div.grid",
    panels.map((panel) => panel.element),
  );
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

/** The request for a chart of the blamed rank beside the others: its tensor, memory or time. */
function culpritsChart({ tensor, rule, phase }) {
  if (tensor && tensor !== "losses/loss") return ["tensor", { tensor }];
  if (rule === "memory_growth") return ["quantity", { quantity: "memory" }];
  return ["quantity", { quantity: tensor ? "work" : (phase ?? "work") }];
}

function incidentView() {
  const head = h("div", note("Loading…"));
  const [source, details, others] = [h("div"), h("div.stack"), h("div")];
  const zoom = zoomBar();
  const culprit = chartPanel("", "", {}, NOTHING_STORED, { follows: "stored" });
  const loss = chartPanel(CHARTS.loss[0], "chart", { chart: "loss" }, CHARTS.loss[1]);
  const grid = h("div.grid", { hidden: true }, culprit.element, loss.element);
  const story = new Panel("incident", {}, show, { element: head });
  const element = h("div.stack", head, source, zoom, grid, details, others);
  const view = { element, panels: [story] };

  function show(told) {
    grid.hidden = source.hidden = details.hidden = Boolean(told.problem);
    if (told.problem) return fill(head, h("section.card", note(told.problem)));
    [culprit.what, culprit.fields] = culpritsChart(told);
    view.panels = [story, culprit, loss];

    const amongLayers = linkTo("layers", { tensor: told.tensor });
    const amongRanks = linkTo("ranks", {
      quantity: told.tensor ? "loss" : culprit.fields.quantity,
    });
    const links = h(
      "p.aside.links",
      told.tensor && h("a", { href: amongLayers }, "See it among the layers"),
      h("a", { href: amongRanks }, "See all ranks"),
    );
    const title = [tag(told.level, told.rule), h("h1", told.title)];
    const body = [particulars(told), told.details.map(messageLine), links];
    fill(head, h(`section.verdict.${told.level}`, title, body));

    const sections = told.sections.map(({ title, text }) =>
      h("section.card", h("h2", title), h("pre", { tabIndex: 0 }, text)),
    );
    const beforeCharts = sections.length > 1 ? 1 : 0;
    fill(source, sections.slice(0, beforeCharts));
    fill(details, sections.slice(beforeCharts));
  }

  view.update = (status) => {
    zoom.update(status.incidents.length ? status.span : null, status.attempts);
    const shownId = place.incident ?? status.incidents[0]?.id;
    const rest = status.incidents.filter((each) => each.id !== shownId);
    fill(others, messageList("Other incidents", rest));
  };
  return view;
}
