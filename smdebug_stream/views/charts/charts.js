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
    height: 240,
    ...given.layout,
    margin: { t: 22, r: 12, b: given.layout.showlegend ? 52 : 28, l: 44, ...given.layout.margin },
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
