// The tables of the overview: the map, the jobs side by side, TPUs and provenance.
const MAP_ROWS_A_PAGE = 150;
const STATUS_WORDS = { exact: "passes", close: "passes", recorded: "not judged", unsupported: "not judged", diff: "differs" };
// A bare "nan" would read as the result, although that may just as well lack a NaN.
const CAUSE_WORDS = { nan: "wrong about NaN", inf: "wrong about inf" };
const FAILING = ["diff", "error", "crash", "timeout"];
// Errors that are this many times apart are another outcome. Any error under 1 ULP is rounding.
const JOBS_APART = 2;

const hasErrors = (cell) => cell.sides.some((side) => side.ulp !== null);
const faultsIn = (cell) => findingsIn(cell).filter((one) => ["finding", "improvement"].includes(one.kind));
const cellAddress = (cell, view) => address({ op: cell.op, chart: chartName(cell), of: data.jobs[cell.job].name, ...view });

// The largest of findings that have one blame and one cause, as a link to just that one.
function faultText(cell, same) {
  const lead = same.reduce((a, b) => (b.ulp > a.ulp ? b : a));
  const who = lead.trend ?? lead.verdict ?? lead.who ?? (lead.blame === "both" ? "both" : "differ");
  const what = lead.change ?? (lead.cause === "accuracy" && lead.ulp && !lead.verdict ? figure(lead.ulp) : CAUSE_WORDS[lead.cause] ?? lead.cause);
  return [toneOf(lead), cellAddress(cell, { finding: lead.id }), `${SIGNS[lead.kind]} ${who}: ${what}`];
}

// The tone, the link and the words of each line in a cell.
function cellTexts(cell) {
  const faults = faultsIn(cell);
  const unchecked = findingsIn(cell).find((one) => one.kind === "unchecked");
  const gap = unchecked ? [["other", cellAddress(cell, { finding: unchecked.id }), "? unchecked"]] : [];
  if (faults.length) return [...[...groupBy(faults, (one) => [one.blame, one.cause, one.verdict].join()).values()].map((same) => faultText(cell, same)), ...gap];
  if (unchecked) return gap;
  const word = STATUS_WORDS[cell.status] ?? cell.status;
  if (word !== "passes") return [[FAILING.includes(cell.status) ? "other" : "none", cellAddress(cell), word]];
  // The whole model's row only says that no kernel or compiler is at fault.
  if (cell.op === "model" && data.findings.some((one) => one.kind === "finding")) return [["none", cellAddress(cell), "see the findings"]];
  const ulp = cell.sides[0]?.ulp ?? null;
  return [["pass", cellAddress(cell), ulp === null ? word : figure(ulp)]];
}

function gridCell(cell) {
  if (!cell) return element("td");
  const texts = cellTexts(cell);
  const [tone] = texts.find(([tone]) => ["subject", "both"].includes(tone)) ?? texts[0];
  // A row's first link is its one tab stop, and the op's page leads to every dtype.
  return element(`td.${tone}`, texts.map(([own, href, text]) => having({ tabIndex: -1, className: own }, link(href, text))));
}

// A row's cells come worst first, and each has a column of its own.
function grid(rows, labelOf, columns, columnOf) {
  const made = table("table.grid", ["op", ...columns], []);
  const line = (cells) => {
    const name = having({ scope: "row" }, element("th", link(cellAddress(cells[0]), labelOf(cells[0]))));
    return element("tr", name, columns.map((column) => gridCell(cells.find((cell) => columnOf(cell) === column))));
  };
  return scrolling([made, paged(made.tBodies[0], rows, line, MAP_ROWS_A_PAGE)]);
}

function mapKey(hasUlp) {
  const { names, replay } = shownJobs()[0] ?? data.jobs[0];
  const ofOps = [tag("subject", `✗ ${names.subject} or both wrong`), names.baseline !== "the truth" && tag("baseline", `✗ ${names.baseline} wrong`), tag("other", "✗ they differ, with no blame")];
  // A line's formula or leak is no fault of the framework's.
  const ofLines = [tag("subject", "✗ a finding in your code")];
  const blames = replay
    ? [tag("subject", "✗ got worse"), tag("pass", "✓ got better"), tag("other", "✗ only changed")]
    : [...(data.findings.some((one) => !one.verdict) ? ofOps : []), ...(data.findings.some((one) => one.verdict && one.kind === "finding") ? ofLines : [])];
  const tags = [...blames, tag("pass", replay ? "unchanged since the dump" : "passes"), tag("none", "known (an accepted difference), or not judged")];
  return [
    element("p.key", tags.filter(Boolean).map((one) => [one, " "])),
    hasUlp && muted(`A figure is the largest error in ULP, of the side that is named or else of the subject (${names.subject}). A sum may pass with a large one, since its tolerance grows with its terms.`),
  ];
}

// `passing` chooses the rows. They have all their cells, since an empty one means that there is no such case.
function mapSection(passing, findings) {
  if (!passing.length || !data.findings.length && !data.jobs.some((job) => job.judged)) return "";
  const labels = new Set(passing.map(opLabel));
  const cells = data.cells.filter((cell) => inColumns(cell) && labels.has(opLabel(cell)));
  const column = (cell) => [cell.dtype, data.jobs[cell.job].name].filter(Boolean).join(" · ");
  // The commonest dtypes come first, and the ops in the order of their findings.
  const byDtype = groupBy(cells, (cell) => cell.dtype);
  const columns = [...byDtype.values()].sort((a, b) => b.length - a.length).flatMap((same) => distinct(same.map(column)).sort());
  const byOp = groupBy(cells, opLabel);
  const rows = distinct([...findings.map(opLabel), ...byOp.keys()].map((label) => byOp.get(label)));
  return section("map", "Every op in every dtype", mapKey(cells.some(hasErrors)), grid(rows, opLabel, columns, column));
}

// For an op's cells in one dtype: how many times the jobs' errors are apart, or infinity if they end otherwise.
function spreadOf(cells) {
  const outcome = (cell) => `${STATUS_WORDS[cell.status] ?? cell.status} ${distinct(faultsIn(cell).map((one) => `${one.blame} ${one.cause}`)).sort()}`;
  if (cells.length < data.jobs.length || distinct(cells.map(outcome)).length > 1) return Infinity;
  const spreads = [0, 1].map((side) => cells.map((cell) => Math.max(cell.sides[side]?.ulp ?? 0, 1))).map((errors) => Math.max(...errors) / Math.min(...errors));
  return Math.max(...spreads);
}

function jobsSection(passing) {
  if (shownJobs().length < 2 || !passing.length) return "";
  const label = (cell) => `${opLabel(cell)} · ${cell.dtype}`;
  const rows = [...groupBy(data.cells, label).values()].map((cells) => ({ cells, spread: spreadOf(cells) }));
  const ops = (test) => distinct(rows.filter(({ spread }) => test(spread)).map(({ cells }) => opLabel(cells[0]))).length;
  const [otherwise, apart] = [ops((spread) => spread === Infinity), ops((spread) => spread >= JOBS_APART && spread < Infinity)];
  const lead = [
    otherwise > 0 && `The jobs end differently for ${count(otherwise, "op")}. `,
    apart > 0 && `For ${count(apart, "op")} they end the same way, but with largest errors ${JOBS_APART} or more times apart. `,
    otherwise || apart ? "The largest differences come first." : `Every op ends the same way in every job, with largest errors less than ${JOBS_APART} times apart.`,
  ];
  const labels = new Set(passing.map(label));
  const shown = rows.filter(({ cells }) => labels.has(label(cells[0]))).sort((a, b) => b.spread - a.spread || 0);
  const jobName = (cell) => data.jobs[cell.job].name;
  return section("jobs", "The jobs side by side", element("p", lead), grid(shown.map(({ cells }) => cells), label, data.jobs.map((job) => job.name), jobName));
}

function tpuSection(cells) {
  const shown = new Set(cells.map((cell) => `${cell.op} ${cell.dtype}`));
  const rows = data.tpu.rows.filter(([op, dtype]) => shown.has(`${op} ${dtype}`)).map((cells) => row("td", cells.map((one) => String(one ?? ""))));
  return rows.length > 0 && section("tpu", "Far worse on a TPU, in published ULP", scrolling(table("table", data.tpu.header, rows)), muted(data.tpu.credit));
}

function provenanceSection() {
  const rows = data.provenance.map(([key, ...all]) => {
    const values = all.filter((_, job) => inJob(job));
    return having({ className: new Set(values).size > 1 ? "differs" : "" }, row("td", [key, ...values]));
  });
  const made = table("table", ["", ...shownJobs().map((job) => job.name)], rows);
  return having({ id: "provenance" }, element("section", element("details", element("summary", element("h2", "Versions and settings")), scrolling(made))));
}
