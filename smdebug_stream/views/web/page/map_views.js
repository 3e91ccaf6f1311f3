// The heat maps of layers and of ranks. Their rows' labels are the page's own, beside the figure.

const ROW_PIXELS = 22;
const MAP_MARGIN = { t: 22, b: 84, l: 0, r: 4, autoexpand: false };

function heatMap(onClick) {
  const plot = new Plot(onClick);
  const labels = h("ul.labels");
  labels.style.paddingTop = `${MAP_MARGIN.t}px`;
  return {
    element: h("div.map", labels, plot.element),
    show(rows, figure, otherwise) {
      fill(labels, figure ? rows : []);
      labels.hidden = !figure;
      if (figure) {
        figure.layout.margin = MAP_MARGIN;
        figure.layout.height = MAP_MARGIN.t + MAP_MARGIN.b + ROW_PIXELS * rows.length;
        figure.layout.xaxis.automargin = figure.layout.yaxis.automargin = false;
        figure.data.forEach((trace) => (trace.ygap = 1));
      }
      return plot.show(figure, otherwise);
    },
  };
}

function toggleBranch(path) {
  const toggled = new Set((place.toggled ?? "").split("\n").filter(Boolean));
  if (!toggled.delete(path)) toggled.add(path);
  go({ toggled: [...toggled].join("\n") }, { replace: true });
}

function openRow(row) {
  if (row?.tensor) go({ tensor: row.tensor });
  else if (row) toggleBranch(row.path);
}

function layerLabel(row) {
  const isBranch = row.is_open !== null;
  const fold = {
    type: "button",
    ariaExpanded: String(row.is_open),
    ariaLabel: `Fold or unfold ${row.label}`,
  };
  const item = h(
    `li.${row.tensor && row.tensor === place.tensor ? "chosen" : ""}`,
    isBranch
      ? h("button.fold", { ...fold, onclick: () => toggleBranch(row.path) })
      : h("span.fold"),
    h("button.name", { type: "button", title: row.path, onclick: () => openRow(row) }, row.label),
    row.is_open === false && h("small", counted(row.members, "tensor")),
  );
  item.style.paddingLeft = `${12 * row.depth}px`;
  return item;
}

function layersView() {
  let rows = [];
  const zoom = zoomBar();
  const [menus, more, lines] = [h("span.toolbar"), h("div"), h("div.toolbar.corner")];
  const map = heatMap((depth) => openRow(rows[Math.floor(depth * rows.length)]));
  const legend = note(
    "A cell has the largest size among its steps, ranks and layers. Red is not finite.",
  );
  const card = h(
    "section.card",
    h("div.toolbar", menus, searchField("Search", "layer name")),
    map.element,
    legend,
    more,
  );
  const detail = chartPanel("", "tensor", {}, NOTHING_STORED, {
    follows: "stored",
    controls: lines,
  });
  detail.element.classList.add("pinned");

  function show(answer) {
    rows = answer.rows ?? [];
    if (!answer.problem) {
      const collections = Object.fromEntries(answer.collections.map((name) => [name, name]));
      const colours = { "": "size", change: "% from the row's median" };
      fill(
        menus,
        menu("Collection", collections, answer.collection, (collection) =>
          go({ collection, toggled: null }),
        ),
        menu("Statistic", answer.statistics, place.statistic ?? "l2", (statistic) =>
          go({ statistic }),
        ),
        menu("Colour", colours, place.colours ?? "", (colours) => go({ colours })),
      );
    }
    fill(
      more,
      answer.more > 0 && note(`${counted(answer.more, "more row")}: fold some, or search.`),
    );
    legend.hidden = !answer.figure;
    const nothing = place.search
      ? "No layer has that in its name."
      : "Nothing is stored of these steps.";
    return map.show(rows.map(layerLabel), answer.figure, answer.problem ?? nothing);
  }

  const panel = new Panel("layers", {}, show, { element: card });
  const view = { element: h("div.stack", zoom, card, detail.element), panels: [panel] };
  view.update = (status) => {
    zoom.update(status.span, status.attempts);
    detail.element.hidden = !place.tensor;
    view.panels = place.tensor ? [panel, detail] : [panel];
    const choices = { "": status.ranks > 8 ? "blamed, and a band" : "each", band: "a band" };
    fill(
      lines,
      menu("Ranks", choices, place.ranks ?? "", (ranks) => go({ ranks })),
      h("button", { type: "button", onclick: () => go({ tensor: null }) }, "Close"),
    );
  };
  return view;
}

function rankLabels(answer) {
  const labels = answer.rows.map((row, index) => {
    const beginsAHost = answer.rows[index - 1]?.host !== row.host;
    const rank = h(`span.rank.${row.is_blamed ? "blamed" : ""}`, `rank ${row.rank}`);
    return h(
      `li.${beginsAHost ? "host" : ""}`,
      h("span.name", { title: row.host }, beginsAHost && row.host),
      rank,
    );
  });
  const rest = h(
    "li.host",
    h("span.name"),
    h("span.rank", `${answer.more.toLocaleString("en")} more`),
  );
  return answer.more ? [...labels, rest] : labels;
}

function ranksView() {
  const zoom = zoomBar();
  const [menus, pager, legend] = [h("span.toolbar"), h("div.toolbar"), note("")];
  const map = heatMap();
  const card = h(
    "section.card",
    h("div.toolbar", menus, searchField("Search", "host or rank")),
    map.element,
    legend,
    pager,
  );

  function show(answer) {
    if (answer.problem) return map.show([], null, answer.problem);
    const colours = { "": "against the median rank", size: "size" };
    fill(
      menus,
      menu("Show", answer.quantities, place.quantity ?? "work", (quantity) =>
        go({ quantity, page: null }),
      ),
      menu("Colour", colours, place.colours ?? "", (colours) => go({ colours })),
    );
    const turn = (words, by, disabled) =>
      h(
        "button",
        { type: "button", disabled, onclick: () => go({ page: answer.page + by }) },
        words,
      );
    fill(
      pager,
      answer.pages > 1 && [
        turn("Previous", -1, answer.page === 0),
        turn("Next", 1, answer.page === answer.pages - 1),
        h("span.hint", `Page ${answer.page + 1} of ${answer.pages}`),
      ],
    );
    const unit = answer.unit && ` In ${answer.unit}.`;
    legend.textContent = `Blamed and odd ranks come first, with their hosts. A cell has its oddest step.${unit}`;
    legend.hidden = !answer.figure;
    const nothing = answer.rows.length
      ? "That was not recorded in these steps."
      : "No host or rank is called that.";
    return map.show(rankLabels(answer), answer.figure, nothing);
  }

  return {
    element: h("div.stack", zoom, card),
    panels: [new Panel("ranks", {}, show, { element: card })],
    update: (status) => zoom.update(status.span, status.attempts),
  };
}
