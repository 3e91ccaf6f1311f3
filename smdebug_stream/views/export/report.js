for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.firstElementChild.textContent);
  chart.replaceChildren();
  drawChart(chart, figure);
}
