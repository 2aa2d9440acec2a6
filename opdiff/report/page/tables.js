// The tables of the overview: the map, the jobs side by side, TPUs and provenance.
const MAP_ROWS_A_PAGE = 150;
const STATUS_WORDS = { exact: "passes", close: "passes", recorded: "not judged", unsupported: "not judged", diff: "differs" };
const FAILING = ["diff", "error", "crash", "timeout"];

// The worst of each side that has a finding, under that side's name.
function faultTexts(findings) {
  return [...groupBy(findings, (one) => one.blame).values()].map((same) => {
    const [lead] = same;
    const ulp = Math.max(...same.map((one) => (one.cause === "accuracy" && one.ulp) || 0));
    const what = distinct(same.map((one) => (one.cause === "accuracy" && ulp ? figure(ulp) : one.cause))).join(", ");
    const who = lead.trend ?? data.jobs[lead.job].names[lead.blame] ?? (lead.blame === "both" ? "both" : "differ");
    return element(`div.${toneOf(lead)}`, `${lead.trend === "got better" ? "✓" : "✗"} ${who}: ${what}`);
  });
}

// `cells` come worst first.
function gridCell(cells, findingsByCell) {
  if (!cells) return element("td");
  const [worst] = cells;
  const findings = cells.flatMap((cell) => findingsByCell.get(cellKey(cell)) ?? []).filter((one) => !one.known);
  const href = address({ op: worst.op, chart: chartName(worst) });
  // A row's first link is its one tab stop, and the op's page leads to every dtype.
  const filled = (tone, texts) => element(`td.${tone}`, having({ tabIndex: -1 }, link(href, texts)));
  if (findings.length) return filled(toneOf(findings.find((one) => one.blame === "subject") ?? findings[0]), faultTexts(findings));
  const word = STATUS_WORDS[worst.status] ?? worst.status;
  if (word !== "passes") return filled(FAILING.includes(worst.status) ? "other" : "none", [word]);
  const errors = cells.map((cell) => cell.sides[0]?.ulp ?? null).filter((ulp) => ulp !== null);
  return filled("pass", [errors.length ? figure(Math.max(...errors)) : word]);
}

function grid(rows, columns, columnOf, findingsByCell) {
  const made = table("table.grid", ["op", ...columns], []);
  const line = (cells) => {
    const byColumn = groupBy(cells, columnOf);
    const name = link(address({ op: cells[0].op, chart: chartName(cells[0]) }), opLabel(cells[0]));
    return element("tr", having({ scope: "row" }, element("th", name)), columns.map((column) => gridCell(byColumn.get(column), findingsByCell)));
  };
  return scrolling([made, paged(made.tBodies[0], rows, line, MAP_ROWS_A_PAGE)]);
}

function mapKey() {
  const { names, replay } = shownJobs()[0] ?? data.jobs[0];
  const blames = replay
    ? [tag("subject", "✗ got worse"), tag("pass", "✓ got better"), tag("other", "✗ only changed")]
    : [tag("subject", `✗ ${names.subject} or both wrong`), tag("baseline", `✗ ${names.baseline} wrong`), tag("other", "✗ they differ, with no blame")];
  const tags = [...blames, tag("pass", replay ? "0.5 as in the dump" : "0.5 passes"), tag("none", "known, or not judged")];
  return [
    element("p.key", tags.map((one) => [one, " "])),
    muted(`A figure is the largest error in ULP, of the side that is named or else of the subject (${names.subject}). A sum may pass with a large one, since its tolerance grows with its terms.`),
  ];
}

function mapSection(cells, findingsByCell) {
  if (!cells.length || !data.jobs.some((job) => job.judged || job.fresh)) return "";
  const column = (cell) => [cell.dtype, data.jobs[cell.job].name].filter(Boolean).join(" · ");
  // The commonest dtypes come first, and the ops in the order of their findings.
  const byDtype = groupBy(cells, (cell) => cell.dtype);
  const columns = [...byDtype.values()].sort((a, b) => b.length - a.length).flatMap((same) => distinct(same.map(column)).sort());
  const byOp = groupBy(cells, opLabel);
  const leads = [...findingsByCell.values()].map(([lead]) => opLabel(lead));
  const rows = distinct([...leads, ...byOp.keys()].map((label) => byOp.get(label)));
  return section("map", "Every op in every dtype", mapKey(), grid(rows, columns, column, findingsByCell));
}

function jobsSection(cells, findingsByCell) {
  if (shownJobs().length < 2 || !cells.length) return "";
  const outcome = (cell) => {
    const faults = (findingsByCell.get(cellKey(cell)) ?? []).map((one) => `${one.blame} ${one.cause}`);
    return `${cell.dtype} ${STATUS_WORDS[cell.status] ?? cell.status} ${distinct(faults).sort()}`;
  };
  const differs = (own) => {
    const byJob = groupBy(own, (cell) => cell.job);
    return distinct(data.jobs.map((_, at) => `${byJob.get(at)?.map(outcome).sort()}`)).length > 1;
  };
  const byDifference = groupBy(groupBy(cells, opLabel).values(), differs);
  const [different, same] = [true, false].map((key) => byDifference.get(key) ?? []);
  const lead = different.length ? `The jobs end differently for ${count(different.length, "op")}, listed first.` : "Every op ends the same way in every job.";
  const jobName = (cell) => data.jobs[cell.job].name;
  return section("jobs", "The jobs side by side", element("p", lead), grid([...different, ...same], data.jobs.map((job) => job.name), jobName, findingsByCell));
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
