"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

// Every piece of a run's text reaches the page through here, as a text node.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"];
const colourOf = (number) => COLOURS[number % COLOURS.length];
// Plotly reads a little HTML in labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%{", "% {");

function lines(chart) {
  return chart.series.flatMap(({ family, x, y, low, high }) => {
    const color = colourOf(family);
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const band = low ? [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: color + "2b" }] : [];
    const line = { color, width: 1.8, dash: family < COLOURS.length ? "solid" : "dot" };
    const mode = x.length < 16 ? "lines+markers" : "lines";
    return [...band, { x, y, mode, line, name: label(data.families[family]) }];
  });
}

// One run's parts are stacked over its steps; several runs get a bar each, of their means.
function stacks(chart) {
  const mean = (values) => values.reduce((a, b) => a + b) / values.length;
  return chart.keys.map((key, number) => {
    const keySeries = chart.series.filter((series) => series.key === key);
    const color = ["#64748b", "#f59e0b", "#14b8a6", "#cbd5e1"][number];
    const name = key.split("/").pop();
    if (data.families.length === 1) {
      return { x: keySeries[0].x, y: keySeries[0].y, name, stackgroup: "all", line: { width: 0, color }, fillcolor: color };
    }
    const names = keySeries.map((series) => label(data.families[series.family]));
    return { type: "bar", orientation: "h", x: keySeries.map((series) => mean(series.y)), y: names, name, marker: { color } };
  });
}

function draw(plot, chart) {
  const bars = chart.stacked && data.families.length > 1;
  const axis = { gridcolor: "#eef0f4", zerolinecolor: "#dde1e8", automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 40, r: 12, t: chart.stacked ? 26 : 10, b: 26 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#647084" },
    xaxis: axis,
    yaxis: { ...axis, hoverformat: ".4g", ...(bars && { type: "category" }) },
    hovermode: bars ? "y unified" : "x unified",
    barmode: "stack",
    showlegend: chart.stacked,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
  Plotly.newPlot(plot, (chart.stacked ? stacks : lines)(chart), layout, { displayModeBar: false, responsive: true });
}

// A chart is drawn when it comes near the window, so that a report with hundreds opens at once.
const charts = new Map();
const observer = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      draw(target, charts.get(target));
    }
  },
  { rootMargin: "800px" },
);

for (const section of data.sections) {
  const grid = make("div", "charts");
  const details = make("details", "", make("summary", "", section.title), grid);
  details.open = !["Evaluation", "Everything else"].includes(section.title);
  document.getElementById("curves").append(details);
  for (const chart of section.charts) {
    const plot = make("div", "plot");
    const caption = make("figcaption", "", chart.title);
    caption.title = `${chart.keys.join(", ")}, by step`;
    grid.append(make("figure", "card", caption, plot));
    charts.set(plot, chart);
    observer.observe(plot);
  }
}
for (const swatch of document.querySelectorAll(".swatch")) {
  swatch.style.background = colourOf(swatch.dataset.family);
}
