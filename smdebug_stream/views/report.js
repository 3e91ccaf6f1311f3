for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.firstElementChild.textContent);
  chart.replaceChildren();
  Plotly.newPlot(chart, figure.data, figure.layout, { responsive: true, displayModeBar: false });
}
