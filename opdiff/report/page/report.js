"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PAGE = 200, MOST_MAP_ROWS = 400, LEAST_ULP = 0.01;
const COLOURS = ["#1f6fd0", "#e07b00", "#1a9466", "#9a4fc4", "#c23a3a", "#5b6675"];
const FAILED = ["crash", "timeout", "error"];
const CHART = { responsive: true, displayModeBar: false };
let listed = PAGE;

// Everything from the run goes into the page as text, and into Plotly's labels escaped.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children.filter((child) => child !== undefined && child !== ""));
  return made;
}
const escaped = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const distinct = (values) => [...new Set(values)].filter(Boolean);
const small = (text) => (text ? element("div", text) : "");
const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, ...[cell].flat())));
const jobName = (cell) => data.jobs[cell.job].name;

function link(text, path) {
  if (!/^(repro|evidence)\//.test(path ?? "")) return "";
  return Object.assign(element("a", text), { href: path.split("/").map(encodeURIComponent).join("/") });
}

function offer(id, values, any) {
  $(id).replaceChildren(...(any ? [new Option(any, "")] : []), ...values.map((value) => new Option(value, value)));
}

function passes(texts, fields) {
  const haystack = texts.join(" ").toLowerCase();
  return (
    $("search").value.toLowerCase().split(/\s+/).every((word) => haystack.includes(word)) &&
    Object.entries(fields).every(([id, value]) => !$(id).value || $(id).value === value)
  );
}

function findingRow(finding) {
  const made = row("td", [
    [finding.op, small(finding.variant === "default" ? "" : finding.variant), small(finding.source), small(finding.job)],
    finding.dtype,
    finding.culprit,
    finding.cause,
    [finding.summary, small(finding.remedy && `Remedy: ${finding.remedy}`), small(finding.reason && `Known: ${finding.reason}`)],
    [String(finding.cases), small(finding.coverage)],
    [link("script", finding.repro), link("programs", finding.evidence)],
  ]);
  Object.assign(made, { className: finding.reason ? "known" : "", title: finding.case, tabIndex: 0 });
  made.onclick = () => chooseOp(finding.op, finding.dtype);
  made.onkeydown = (event) => event.key === "Enter" && made.onclick();
  return made;
}

function showFindings() {
  const matching = data.findings.filter(
    ({ dtype, cause, culprit, job, ...rest }) =>
      ($("known").checked || !rest.reason) &&
      passes([dtype, cause, culprit, ...Object.values(rest)], { dtype, cause, culprit, job }),
  );
  const header = row("th", ["op", "dtype", "verdict", "cause", "worst element", "cases", ""]);
  $("findings").replaceChildren(...(matching.length ? [header] : []), ...matching.slice(0, listed).map(findingRow));
  $("shown").textContent = data.findings.length ? `${matching.length} of ${data.findings.length}` : "none";
  $("more").hidden = matching.length <= listed;
}

function showMap() {
  const cells = data.cells.filter((cell) => passes([cell.op, cell.dtype], { dtype: cell.dtype, job: jobName(cell) }));
  const column = (cell) => [cell.dtype, jobName(cell)].filter(Boolean).join(" · ");
  const [ops, columns] = [distinct(cells.map((cell) => cell.op)), distinct(cells.map(column)).sort()];
  const shown = ops.slice(0, MOST_MAP_ROWS);
  const [rowOf, columnOf] = [shown, columns].map((names) => new Map(names.map((name, at) => [name, at])));
  const [z, text, hovertext, chosen] = [0, 1, 2, 3].map(() => shown.map(() => columns.map(() => null)));
  for (const cell of cells.filter((one) => rowOf.has(one.op))) {
    const [y, x, ulp] = [rowOf.get(cell.op), columnOf.get(column(cell)), cell.sides[0]?.ulp ?? null];
    // A sum may be thousands of ULP off and pass, so only a case that fails gets a warm colour.
    const size = Math.min(Math.log10(1 + (ulp ?? 0)) / 4, 1);
    z[y][x] = FAILED.includes(cell.status) ? 1 : cell.status === "diff" ? 0.55 + 0.45 * size : 0.45 * size;
    const figure = ulp === null ? "" : ulp < 1e4 ? String(ulp) : ulp.toExponential(0);
    text[y][x] = cell.status === "diff" ? `${figure} ✗` : figure || cell.status;
    const sides = cell.sides.filter((side) => side.ulp !== null).map((side) => `${side.runner}: ${side.ulp} ULP`);
    hovertext[y][x] = [`${cell.op} ${column(cell)}`, `${cell.cases} cases, worst ${cell.status}`, ...sides].map(escaped).join("<br>");
    chosen[y][x] = cell;
  }
  const axis = (names) => ({ tickvals: names.map((_, at) => at), ticktext: names.map(escaped), automargin: true, fixedrange: true, showgrid: false, zeroline: false, ticks: "" });
  const colorscale = [[0, "#f0f5fb"], [0.45, "#9dbfe6"], [0.5, "#9dbfe6"], [0.55, "#fdd9a8"], [1, "#e8694a"]];
  const labelled = shown.length * columns.length < 6000;
  const trace = { type: "heatmap", z, hovertext, hoverinfo: "text", hoverongaps: false, colorscale, zmin: 0, zmax: 1, showscale: false, xgap: 2, ygap: 2 };
  if (labelled) Object.assign(trace, { text: text.map((line) => line.map((one) => one ?? "")), texttemplate: "%{text}", textfont: { size: 11 } });
  const layout = { height: 110 + 20 * shown.length, margin: { t: 50, b: 20, l: 160, r: 20 }, xaxis: { ...axis(columns), side: "top" }, yaxis: { ...axis(shown), autorange: "reversed" } };
  if (ops.length > shown.length) layout.title = { text: `The worst ${shown.length} of ${ops.length} ops. Search finds the others.`, font: { size: 12 } };
  $("map").style.height = `${layout.height}px`;
  Plotly.newPlot("map", [trace], layout, CHART).then((map) =>
    map.on("plotly_click", ({ points: [{ x, y }] }) => chosen[y][x] && chooseOp(chosen[y][x].op, chosen[y][x].dtype)),
  );
}

function chooseOp(op, dtype) {
  const dtypes = distinct(data.cells.filter((cell) => cell.op === op).map((cell) => cell.dtype));
  if (!dtypes.length) return;
  $("op").value = op;
  offer("op-dtype", dtypes);
  $("op-dtype").value = [dtype, "float32", dtypes[0]].find((name) => dtypes.includes(name));
  showCharts();
}

function showCharts() {
  const cells = data.cells.filter((cell) => cell.op === $("op").value && cell.dtype === $("op-dtype").value);
  const sides = cells.flatMap((cell) => cell.sides.map((side) => ({ ...side, name: escaped(`${side.runner} ${jobName(cell)}`.trim()) })));
  const marker = (at) => ({ color: COLOURS[at % COLOURS.length] });
  const frame = (x, y) => ({
    height: 300,
    margin: { t: 30, b: 50, l: 60, r: 10 },
    showlegend: true,
    legend: { orientation: "h", y: 1.15 },
    xaxis: { automargin: true, exponentformat: "power", ...x },
    yaxis: { type: "log", exponentformat: "power", ...y },
  });
  const curves = sides.map((side, at) => ({ x: side.x, y: side.y.map((ulp) => Math.max(ulp, LEAST_ULP)), name: side.name, mode: "markers", marker: { ...marker(at), size: 5, opacity: 0.75 } }));
  Plotly.react("curve", curves, frame({ type: "log", title: { text: "size of the input" } }, { title: { text: "largest error, ULP" } }), CHART);
  const bin = (at) => (at < data.edges.length ? `≤ ${data.edges[at]}` : "more");
  const bars = sides.map((side, at) => ({ type: "bar", x: side.histogram.map((_, place) => bin(place)), y: side.histogram, name: side.name, marker: marker(at) }));
  Plotly.react("histogram", bars, frame({ type: "category", title: { text: "error, ULP" } }, { title: { text: "elements" } }), CHART);
  $("coverage").textContent = sides.some((side) => side.histogram.length)
    ? `${cells.some((cell) => cell.exhaustive) ? "Exhaustive" : "Sampled"}, against the truth. Errors under ${LEAST_ULP} ULP are drawn there. An op that combines elements is drawn against the size of its result.`
    : "No error against the truth was measured for this op.";
}

function start() {
  $("headline").textContent = `${data.fresh} finding${data.fresh === 1 ? "" : "s"}`;
  const counts = (job) => Object.entries(job.counts).map(([status, count]) => `${count} ${status}`).join(", ");
  $("counts").append(...data.jobs.map((job) => element("div", job.name && `${job.name}: `, counts(job))));
  $("notes").append(...data.notes.map((note) => element("li", note)));
  offer("dtype", distinct(data.cells.map((cell) => cell.dtype)).sort(), "every dtype");
  offer("cause", distinct(data.findings.map((finding) => finding.cause)), "every cause");
  offer("culprit", distinct(data.findings.map((finding) => finding.culprit)), "every verdict");
  offer("job", distinct(data.jobs.map((job) => job.name)), "every job");
  $("job").hidden = data.jobs.length < 2;
  offer("op", distinct(data.cells.map((cell) => cell.op)).sort());
  $("tpu-section").hidden = !data.tpu.rows.length;
  $("tpu").append(row("th", data.tpu.header), ...data.tpu.rows.map((cells) => row("td", cells)));
  $("credit").textContent = data.tpu.credit;
  $("provenance").append(row("th", ["", ...data.jobs.map((job) => job.name)]), ...data.provenance.map((cells) => row("td", cells)));

  let pending;
  $("filters").onsubmit = (event) => event.preventDefault();
  $("filters").oninput = () => {
    listed = PAGE;
    showFindings();
    clearTimeout(pending);
    pending = setTimeout(showMap, 250);
  };
  $("more").onclick = () => {
    listed += PAGE;
    showFindings();
  };
  $("op").onchange = () => chooseOp($("op").value, $("op-dtype").value);
  $("op-dtype").onchange = showCharts;

  showFindings();
  const charted = (finding) => data.cells.some((cell) => cell.op === finding.op && cell.sides[0]?.x.length);
  const first = data.findings.find((finding) => finding.cause === "accuracy" && charted(finding)) ?? data.cells[0];
  if (first) chooseOp(first.op, first.dtype);
  showMap();
}

start();
