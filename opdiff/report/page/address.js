// The address after # holds all that the page shows, so a link, Back and a reload give the same view.
const FILTERS = ["q", "dtype", "culprit", "cause", "reach", "job", "known"];
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
let state = {};

function readAddress() {
  state = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// The address of a view with the present filters, unless `view` changes them.
function address(view = {}) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, state[name]]));
  return `#${new URLSearchParams(Object.entries({ ...filters, ...view }).filter(([, value]) => value))}`;
}

const cellKey = (one) => JSON.stringify([one.job, one.op, one.transform, one.dtype]);
const chartName = (one) => (isPlain(one.transform) ? one.dtype : `${one.transform} in ${one.dtype}`);
const inJob = (job) => !state.job || data.jobs[job].name === state.job;
const shownJobs = () => data.jobs.filter((_, at) => inJob(at));
// The cells that a finding has cases in. A convention has many.
const spansOf = (one) => one.spans?.map(([op, transform, dtype]) => ({ job: one.job, op, transform, dtype })) ?? [one];

// Of all findings, since a filter chooses what is listed and never what is said of it.
const findingsByCell = groupBy(data.findings.flatMap((one) => spansOf(one).map((span) => [cellKey(span), one])), ([key]) => key);
const findingsIn = (cell) => findingsByCell.get(cellKey(cell))?.map(([, one]) => one) ?? [];

function isFound(texts) {
  if (!state.q) return true;
  const haystack = texts().flat(Infinity).join(" ").toLowerCase();
  return state.q.toLowerCase().split(/\s+/).every((word) => haystack.includes(word));
}

function textsOf(one) {
  const places = [one.source, one.baseline_source].filter(Boolean);
  return [
    spansOf(one).map((span) => [opLabel(span), span.dtype]),
    [one.variant, one.title, one.function, one.module, one.stack, one.baseline_stack, places, places.map(textAt)],
    [one.label, one.blames, one.cause, one.reach, one.summary, one.details, one.remedy, one.reason],
  ];
}

function findingPasses(one) {
  const fields = { dtype: spansOf(one).map((span) => span.dtype), culprit: one.blames, cause: [one.cause], reach: [one.reach] };
  return (
    (state.known || one.kind !== "known") &&
    inJob(one.job) &&
    Object.entries(fields).every(([name, values]) => !state[name] || values.includes(state[name])) &&
    isFound(() => textsOf(one))
  );
}

const inColumns = (cell) => inJob(cell.job) && (!state.dtype || state.dtype === cell.dtype);

// Only a finding has a blame, a cause or a reach, so those filters keep the cells that have such a finding.
function cellPasses(cell, listed) {
  const needsFinding = state.culprit || state.cause || state.reach;
  return inColumns(cell) && (findingsIn(cell).some((one) => listed.has(one)) || (!needsFinding && isFound(() => [opLabel(cell), cell.dtype])));
}
