// The user's source, with what the run found at each line.
const fileOf = (place) => place.slice(0, place.lastIndexOf(":"));
const lineOf = (place) => Number(place.slice(place.lastIndexOf(":") + 1));
const files = new Map(Object.entries(data.files));
const textAt = (place) => files.get(fileOf(place))?.lines[lineOf(place)];

// `marks` maps `file:line` to a tone, a sign and notes. With `around`, only that line's neighbours are shown.
function listing(name, marks, around) {
  const file = files.get(name) ?? { lines: {}, note: "This file is left out, since the page has too many." };
  const marked = [...marks.keys()].filter((place) => fileOf(place) === name).map(lineOf);
  const numbers = distinct([...Object.keys(file.lines).map(Number), ...marked])
    .filter((number) => !around || Math.abs(number - around) <= 3)
    .sort((a, b) => a - b);
  const lines = numbers.map((number, at) => {
    const { tone, sign, notes = [] } = marks.get(`${name}:${number}`) ?? {};
    const parts = [element("code", String(number)), element("b", sign), element("code", file.lines[number])];
    return [
      at > 0 && number > numbers[at - 1] + 1 && element("div.line.none", element("code", "⋯")),
      element(tone ? `div.line.${tone}` : "div.line", parts, notes.map((note) => element("div", note))),
    ];
  });
  return element("div", element("h3.mono", name), file.note && muted(file.note), having({ tabIndex: 0 }, element("div.code", lines)));
}

// A long listing scrolls, and starts at its first finding.
function revealGuiltyLines() {
  for (const box of document.querySelectorAll(".code")) {
    const line = box.querySelector(".line.subject");
    if (line) box.scrollTop = line.offsetTop - box.offsetTop - box.clientHeight / 3;
  }
}

const SIGNS = { finding: "✗", unchecked: "?", improvement: "✓", known: "≈" };
// `findings` come gravest first.
const markOf = ([lead], notes = []) => ({ tone: lead.kind === "finding" ? "subject" : toneOf(lead), sign: SIGNS[lead.kind], notes });
const excerpt = (place, finding) => place?.includes(":") && listing(fileOf(place), new Map([[place, markOf([finding])]]), lineOf(place));

function stackList(title, frames) {
  const item = ([place, name]) => element("li", `${name} at ${place}`, element("code", textAt(place)?.trim()));
  return frames && element("div", element("h3", title), element("ol.stack", frames.map(item)));
}

function markFindings(marks, findings, column, describe) {
  for (const [place, here] of groupBy(findings.filter((one) => one[column]?.includes(":")), (one) => one[column])) {
    marks.set(place, markOf(here, here.map((one) => link(address({ finding: one.id }), describe(one)))));
  }
  return marks;
}

const listings = (marks, others = []) => distinct([...marks.keys(), ...others].map(fileOf)).map((name) => listing(name, marks));

function modelCode(job, findings) {
  const marks = markFindings(new Map(), findings, "source", (one) => `${one.op}: ${[one.label, one.cause, one.kind === "known" && "known"].filter(Boolean).join(", ")}`);
  const shown = listings(marks, distinct(job.growth.map((step) => step.source)));
  return shown.length > 0 && element("div", findings.some((one) => one.kind === "finding") && muted("✗ marks a line with a finding."), shown);
}

function matchMark({ matched, computed, twins }) {
  if (!matched) return { tone: "none", sign: "·" };
  return { tone: "pass", sign: "✓", notes: twins.length ? [`${matched} of ${count(computed, "value")} also at ${twins.map(baseName).join(", ")}`] : [] };
}

function portCode(job, findings) {
  const side = (title, name, column, describe) => {
    const marks = new Map(job.matches.filter((one) => one.side === name).map((one) => [one.source, matchMark(one)]));
    return element("div", element("h3", title), listings(markFindings(marks, findings, column, describe)));
  };
  const differs = (one, place, other) => `${one.verdict === "port" ? "Differs from" : `${one.label}, against`} ${baseName(place ?? other)}`;
  return element(
    "div",
    element("p", tag("subject", "✗ they differ here"), " ", tag("pass", "✓ a value that the other has too"), " ", tag("none", "· no value in common")),
    element(
      "div.columns",
      side(`The port (${job.names.subject})`, "subject", "source", (one) => `${differs(one, one.baseline_source, "the original")}: ${one.summary}`),
      side(`The original (${job.names.baseline})`, "baseline", "baseline_source", (one) => differs(one, one.source, "the port")),
    ),
  );
}

// With all findings, since a line without its mark would look right.
function codeSections() {
  return shownJobs().map((job) => {
    const own = data.findings.filter((one) => data.jobs[one.job] === job);
    const titled = (name, title, body) => body && element(`section.${name}`, element("h2", title, job.name && ` (${job.name})`), body);
    if (job.kind === "port") return titled("programs", "The two programs", (job.matches.length || own.length) && portCode(job, own));
    if (job.kind !== "model") return "";
    return element("div.columns", titled("source", "The code", modelCode(job, own)), titled("growth", "The error through the run", growthChart(job, own)));
  });
}
