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
const blameOf = (finding) => finding.trend ?? finding.culprit;
const inJob = (job) => !state.job || data.jobs[job].name === state.job;
const shownJobs = () => data.jobs.filter((_, at) => inJob(at));

function isFound(texts) {
  if (!state.q) return true;
  const haystack = texts.join(" ").toLowerCase();
  return state.q.toLowerCase().split(/\s+/).every((word) => haystack.includes(word));
}

function findingPasses(one) {
  const fields = { dtype: one.dtype, culprit: blameOf(one), cause: one.cause, reach: one.reach };
  return (
    (state.known || !one.known) &&
    inJob(one.job) &&
    Object.entries(fields).every(([name, value]) => !state[name] || state[name] === value) &&
    isFound([opLabel(one), one.variant, one.source, one.baseline_source, one.summary, one.remedy, one.reason, ...Object.values(fields)])
  );
}

// Only a finding has a blame, a cause or a reach, so those filters keep the cells that have such a finding.
function cellPasses(cell, findingsByCell) {
  if (findingsByCell.has(cellKey(cell))) return true;
  const needsFinding = state.culprit || state.cause || state.reach;
  return !needsFinding && inJob(cell.job) && (!state.dtype || state.dtype === cell.dtype) && isFound([opLabel(cell), cell.dtype]);
}
