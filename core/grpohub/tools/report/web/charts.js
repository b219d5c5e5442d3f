// The curves, and the legend that hides a run.

const COLOURS = "#2563eb #ea580c #16a34a #9333ea #db2777 #0891b2 #a16207 #475569".split(" ");
const PHASE_COLOURS = ["#64748b", "#f59e0b", "#14b8a6", "#cbd5e1"];
const FOLDED_SECTIONS = ["Evaluation", "Everything else"];
const STEP_AXIS = {
  tickformat: ",d",
  title: { text: "step", standoff: 4 },
  unifiedhovertitle: { text: "step %{x:,d}" },
};
// With a finger, a drag on a chart has to scroll the page, so only a mouse zooms.
const touchScreen = matchMedia("(any-pointer: coarse), (max-width: 700px)");

const hiddenFamilies = new Set();
const chartOfPlot = new Map();

const colourOf = (family) => COLOURS[family % COLOURS.length];

// Plotly reads a little HTML in labels.
function plotlyLabel(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%{", "% {");
}

// A hover label has little room, and the names of a sweep's runs differ at their ends.
function shortName(name) {
  return name.length > 15 ? `${name.slice(0, 4)}…${name.slice(-10)}` : name;
}

function lineTraces({ family, x, y, low, high }, style) {
  const color = colourOf(family);
  const dash = style.dash ?? (family < COLOURS.length ? "solid" : "dot");
  const mode = x.length < 16 ? "lines+markers" : "lines";
  const marker = { size: style.sizes, opacity: 1, line: { width: 0 } };
  const name = plotlyLabel(shortName(data.families[family]));
  const line = { x, y, mode, name, marker, line: { color, width: 1.8, dash } };
  if (!low) return [line];
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const band = { ...edge, y: high, fill: "tonexty", fillcolor: color + "2b" };
  return [{ ...edge, y: low }, band, line];
}

function curveTraces(series) {
  const styles = overlapStyles(series);
  return series.flatMap((curve, index) => lineTraces(curve, styles[index]));
}

// One run's phases are stacked over its steps. Several runs get a bar each, of their means.
function stackTraces(keys, series) {
  return keys.map((key, index) => {
    const ofKey = series.filter((entry) => entry.key === key);
    const color = PHASE_COLOURS[index];
    const name = key.split("/").pop();
    if (data.families.length === 1) {
      const { x, y } = ofKey[0];
      return { x, y, name, stackgroup: "all", line: { width: 0, color }, fillcolor: color };
    }
    const x = ofKey.map((entry) => mean(entry.y));
    const y = ofKey.map((entry) => plotlyLabel(data.families[entry.family]));
    return { type: "bar", orientation: "h", x, y, name, marker: { color } };
  });
}

function chartLayout(chart, series) {
  const hasBars = chart.stacked && data.families.length > 1;
  const axis = {
    gridcolor: "#eef0f4",
    zerolinecolor: "#dde1e8",
    automargin: true,
    exponentformat: "e",
    visible: series.length > 0,
    fixedrange: touchScreen.matches,
  };
  const steps = series.flatMap((entry) => entry.x);
  // Left to itself, Plotly puts ticks between the steps of a short run.
  const needsWholeTicks = !hasBars && steps.every((step) => Math.abs(step - steps[0]) < 6);
  const xAxis = hasBars
    ? { title: { text: "mean seconds in a step", standoff: 4 }, hoverformat: ".3~g" }
    : structuredClone(STEP_AXIS);
  // Plotly would draw a constant between -1 and 1, where a learning rate looks like 0.
  const [value, ...others] = distinct(series.flatMap(({ y, high = [] }) => [...y, ...high]));
  const isConstant = !chart.stacked && value > 0 && others.length === 0;
  const yAxis = hasBars ? { type: "category" } : isConstant && { range: [0, 2 * value] };
  return {
    margin: { l: 40, r: 12, t: chart.stacked ? 26 : 10, b: 38 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#647084" },
    xaxis: { ...axis, ...xAxis, ...(needsWholeTicks && { dtick: 1 }) },
    // The points are rounded to five digits already, and fewer would round them a second time.
    yaxis: { ...axis, hoverformat: ".5~g", ...yAxis },
    dragmode: touchScreen.matches ? false : "zoom",
    hovermode: hasBars ? "y unified" : "x unified",
    hoverlabel: { namelength: -1 },
    barmode: "stack",
    showlegend: chart.stacked,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
}

function drawChart(plot) {
  const chart = chartOfPlot.get(plot);
  const series = chart.series.filter((entry) => !hiddenFamilies.has(entry.family));
  const traces = chart.stacked ? stackTraces(chart.keys, series) : curveTraces(series);
  const options = { displayModeBar: false, responsive: true };
  Plotly.react(plot, traces, chartLayout(chart, series), options);
}

// A chart is drawn when it comes near the window, so that a report with hundreds opens at once.
const plotObserver = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      plotObserver.unobserve(target);
      drawChart(target);
    }
  },
  { rootMargin: "400px" },
);

function redrawCharts() {
  for (const plot of chartOfPlot.keys()) plotObserver.observe(plot);
}

function chartCard(chart) {
  const plot = make("div", "plot");
  chartOfPlot.set(plot, chart);
  const caption = make("figcaption", "", chart.title);
  caption.title = `${chart.keys.join(", ")}, by step`;
  return make("figure", "card", caption, plot);
}

function toggleFamily(entry) {
  const family = Number(entry.dataset.family);
  const wasHidden = hiddenFamilies.delete(family);
  if (!wasHidden) hiddenFamilies.add(family);
  entry.setAttribute("aria-pressed", wasHidden);
  redrawCharts();
}

function setUpCharts() {
  for (const section of data.sections) {
    const grid = make("div", "charts", section.charts.map(chartCard));
    const details = make("details", "", make("summary", "", section.title), grid);
    details.open = !FOLDED_SECTIONS.includes(section.title);
    byId("curves").append(details);
  }
  for (const swatch of document.querySelectorAll(".swatch")) {
    swatch.style.background = colourOf(swatch.dataset.family);
  }
  for (const entry of document.querySelectorAll("#legend button")) {
    entry.addEventListener("click", () => toggleFamily(entry));
  }
  touchScreen.addEventListener("change", redrawCharts);
  redrawCharts();
}
