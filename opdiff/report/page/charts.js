// Charts. Plotly reads markup in its labels, so text from the run is escaped.
const LEAST_ULP = 0.01;
const JOB_SYMBOLS = ["circle", "diamond-open", "square-open", "triangle-up-open", "star-open"];
const JOB_PATTERNS = ["", "/", ".", "x", "-"];
const escaped = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// Plotly measures its box, so `drawCharts` draws it once it is in the page.
function chart(label, traces, x, y) {
  const axis = { automargin: true, exponentformat: "power", gridcolor: colour("line"), zeroline: false };
  const layout = {
    margin: { t: 10, b: 50, l: 60, r: 10 },
    font: { color: colour("text"), size: 13 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    showlegend: true,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, type: "log", ...y },
  };
  return having({ role: "img", ariaLabel: label, drawing: { traces, layout } }, element("div.chart"));
}

function drawCharts() {
  for (const box of document.querySelectorAll(".chart:not(.js-plotly-plot)")) {
    Plotly.newPlot(box, box.drawing.traces, box.drawing.layout, { responsive: true, displayModeBar: false });
  }
}

const eraseCharts = (parent) => parent.querySelectorAll(".chart").forEach((box) => Plotly.purge(box));

// A log axis for `values`. With `needsTop` it has a place above them all for what has no size.
function axisWithTop(title, values, needsTop) {
  const logs = values.length ? values.map(Math.log10) : [0];
  const [low, high] = [Math.floor(Math.min(...logs, 0)), Math.min(Math.ceil(Math.max(...logs)), 250)];
  const step = Math.ceil((high - low + 1) / 6);
  const powers = Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, at) => low + at * step);
  const top = 10 ** (high + step);
  const ticks = [...powers.map((power) => [10 ** power, `10<sup>${power}</sup>`]), [top, "NaN, ∞"]];
  const range = [low - step / 3, high + (needsTop ? 1.4 : 0.3) * step];
  return { top, axis: { title: { text: title }, range, tickvals: ticks.map(([value]) => value), ticktext: ticks.map(([, text]) => text) } };
}

// The worst error may be in another output, or at an input or result of 0, which a log axis lacks.
const hasWorseElsewhere = (side) => side.ulp > 1.5 * Math.max(...side.y, 1);
const notFinite = (side) => (side.nan ?? 0) + (side.inf ?? 0);

function curveChart(sides) {
  const errors = (side) => side.y.map((ulp) => Math.max(ulp, LEAST_ULP));
  const { top, axis } = axisWithTop("largest error, ULP", sides.flatMap((side) => [...errors(side), side.ulp || 1]), sides.some(notFinite));
  const sizes = sides.flatMap((side) => [...side.x, ...(side.examples ?? [])]);
  if (!sizes.length) return "";
  const span = [Math.min(...sizes) / 2, Math.max(...sizes) * 2];
  const traces = sides.flatMap((side) => {
    const shared = { name: escaped(side.name), legendgroup: side.name, mode: "markers" };
    const marker = { color: colour(side.side), symbol: JOB_SYMBOLS[side.job % JOB_SYMBOLS.length], size: side.side === "subject" ? 8 : 5, opacity: 0.8 };
    const points = { ...shared, x: side.x, y: errors(side), marker };
    const level = (x, y) => ({ ...shared, x, y: x.map(() => y), showlegend: false, hoverinfo: "name" });
    const rule = (y, dash) => ({ ...level(span, y), mode: "lines", line: { color: marker.color, dash, width: 1.5 } });
    const examples = { ...level(side.examples ?? [], top), marker: { color: marker.color, symbol: "x", size: 11 } };
    return [points, ...(hasWorseElsewhere(side) ? [rule(side.ulp, "dash")] : []), ...(notFinite(side) ? [rule(top, "dot"), examples] : [])];
  });
  return having({ id: "curve" }, chart("Error by size of the input", traces, { type: "log", title: { text: "size of the input" } }, axis));
}

function histogramChart(sides) {
  const bins = Array.from({ length: Math.max(6, ...sides.map((side) => side.histogram.length)) }, (_, at) => (at < data.edges.length ? `≤ ${figure(data.edges[at])}` : "more"));
  const extra = ["nan", "inf"].filter((cause) => sides.some((side) => side[cause]));
  const bars = sides.map((side) => ({
    type: "bar",
    name: escaped(side.name),
    x: [...bins, ...extra.map((cause) => (cause === "nan" ? "NaN" : "∞"))],
    y: [...bins.map((_, at) => side.histogram[at] ?? 0), ...extra.map((cause) => side[cause] ?? 0)],
    marker: { color: colour(side.side), pattern: { shape: JOB_PATTERNS[side.job % JOB_PATTERNS.length] } },
  }));
  // The axis starts under 1, or a single value would have no bar.
  const range = [-0.3, Math.log10(Math.max(...bars.flatMap((bar) => bar.y), 10)) + 0.2];
  return having({ id: "histogram" }, chart("Values by error", bars, { type: "category", tickmode: "linear", title: { text: "error, ULP" } }, { range, dtick: 1, title: { text: "results" } }));
}

function coverageOf(cells) {
  const total = (name) => cells.reduce((sum, cell) => sum + cell[name], 0);
  const judged = total("exhaustive") ? `${total("exhaustive")} of ${count(total("cases"), "case")} tried every input.` : `The inputs of ${count(total("cases"), "case")} are a sample.`;
  return `${judged} The charts draw the first output: up to 4,096 values of each case and its worst, or all of a sweep over float32. An input that is tried several times counts each time. Errors under ${LEAST_ULP} ULP are drawn there. An op that combines values is drawn against the size of its result.`;
}

function errorCharts(cells) {
  const sides = cells.flatMap((cell) => {
    const job = data.jobs[cell.job];
    return cell.sides.map((side) => ({ ...side, job: cell.job, name: [job.names[side.side], job.name].filter(Boolean).join(", ") }));
  }).filter((side) => side.histogram.length || notFinite(side));
  if (!sides.length) return "";
  const total = (side) => {
    const parts = [side.ulp !== null && `up to ${figure(side.ulp)} ULP`, notFinite(side) && `wrong about NaN or infinity in ${count(side.cases_not_finite, "case")}`];
    return [tag(side.side, side.name), ` ${parts.filter(Boolean).join(", and ")}. `];
  };
  const curve = curveChart(sides);
  const top = curve && sides.some(notFinite) && " The dotted line stands for all values that are wrong about NaN or infinity, and ✗ marks examples.";
  const worst = curve && sides.some(hasWorseElsewhere) && " A dashed line is a largest error that has no point here, such as one in another output or at 0.";
  return [element("p", sides.map(total)), element("div.columns", curve, histogramChart(sides)), having({ id: "coverage" }, muted(coverageOf(cells), top, worst))];
}

function growthChart(job, findings) {
  if (!job.growth.length) return element("p", "These results do not hold the error of each step.");
  const isSized = (step) => step.run_error > 0 && step.run_error < 1e300;
  const sized = job.growth.filter(isSized).map((step) => step.run_error);
  const floor = Math.min(...sized, 1e-8);
  const { top, axis } = axisWithTop("relative error", [floor, ...sized], job.growth.some((step) => step.run_error >= 1e300));
  const trace = (name, steps) => ({
    name,
    x: steps.map((step) => step.equation),
    y: steps.map((step) => (isSized(step) ? step.run_error : step.run_error ? top : floor)),
    text: steps.map((step) => escaped(`${step.op_name} at ${baseName(step.source || "the top level")}`)),
    hoverinfo: "text+y",
  });
  const equations = new Set(findings.map((one) => one.equation));
  const traces = [
    { ...trace("each step", job.growth), mode: "lines+markers", line: { color: colour("link"), width: 1 }, marker: { size: 5 } },
    { ...trace("a finding", job.growth.filter((step) => equations.has(step.equation))), mode: "markers", marker: { color: colour("subject"), symbol: "x", size: 13 } },
  ];
  return [
    chart("Error of each step of the run", traces, { title: { text: "step of the run" } }, axis),
    muted("How far each step's result was from the same run in float64, op by op, where the model was traced. Exact results lie at the bottom."),
  ];
}
