// Draws a figure from figures.py, in the page or the report. Its colours are CSS variables.

function drawChart(element, figure) {
  const style = getComputedStyle(element);
  const colour = (name) => style.getPropertyValue(name).trim();
  const given = structuredClone(figure);
  const axis = { gridcolor: colour("--grid"), zeroline: false, automargin: true };
  const layout = {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: style.fontFamily, size: 12, color: colour("--faint") },
    hoverlabel: {
      bgcolor: colour("--card"),
      bordercolor: colour("--line"),
      font: { color: colour("--text") },
    },
    hovermode: "x unified",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a swipe must scroll
    height: 240,
    ...given.layout,
    // These are wide enough for most labels. Plotly draws a chart again if one is not.
    margin: { t: 22, r: 12, b: given.layout.showlegend ? 62 : 30, l: 56, ...given.layout.margin },
    legend: {
      orientation: "h",
      traceorder: "normal",
      ...{ x: 0, y: 0, yref: "container", yanchor: "bottom" },
      ...given.layout.legend,
    },
    xaxis: {
      ...axis,
      showgrid: false,
      ticks: "outside",
      tickcolor: colour("--line"),
      ...(given.layout.meta && namesOfBins(given.layout.meta)),
      ...given.layout.xaxis,
    },
    yaxis: {
      ...axis,
      fixedrange: true,
      exponentformat: "e",
      minexponent: 4,
      hoverformat: ",.4~g",
      ticklabelstandoff: 4,
      ...given.layout.yaxis,
    },
  };
  const options = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };
  return Plotly.react(element, given.data, layout, options);
}

/** The x axis's settings by which a hover label names all the steps that a point stands for. */
function namesOfBins({ first, last, width }) {
  const labelalias = {};
  const number = new Intl.NumberFormat("en-US").format;
  for (let start = first; start <= last; start += width) {
    const end = Math.min(start + width - 1, last);
    labelalias[(start + (width - 1) / 2).toFixed(1)] =
      end > start ? `steps ${number(start)} to ${number(end)}` : `step ${number(start)}`;
  }
  return { hoverformat: ".1f", labelalias };
}

const CLICK_PIXELS = 4;
const DOUBLE_CLICK_MS = 500;

/** The browser sends no `dblclick`, since Plotly covers the page between a press and its end. */
function onDoubleClick(element, action) {
  let last = null;
  element.addEventListener("pointerdown", (press) => {
    const isSecond =
      last &&
      press.timeStamp - last.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(press.clientX - last.clientX, press.clientY - last.clientY) <= CLICK_PIXELS;
    last = isSecond || press.target.closest(".legend") ? null : press;
    if (isSecond) addEventListener("pointerup", () => setTimeout(action), { once: true });
  });
}
