// Findings: a row for each story in the overview, and a card for each finding on an op's page.
const STORIES_A_PAGE = 25, CARDS_A_PAGE = 50;
const CAUSES = {
  crash: "the process died",
  timeout: "it did not finish in time",
  error: "it raised an error",
  shape: "the result has another shape",
  dtype: "the result has another dtype",
  nan: "a NaN where there should be none, or none where there should be one",
  inf: "an infinity where there should be none, or none where there should be one",
  value: "another value altogether",
  accuracy: "further from the truth than the tolerance allows",
  range: "outside the values that the function can take",
  unstable: "the same input gives different results",
  zero_sign: "a zero with the wrong sign",
  subnormal: "a tiny number was flushed to zero",
};
const DIAGNOSES = {
  formula: "each op is accurate, but the way that they are combined loses the result",
  fusion: "it is right op by op, and wrong once the compiler fuses the ops",
  port: "the two programs compute different things",
  derivative: "the derivative does not fit the function",
  input: "the fault comes in with an argument",
};
const TREND_TONES = { "got worse": "subject", "got better": "pass", "only changed": "other", "is new": "other" };
// As in the verdict, an op that got worse in any way got worse. Findings with no trend keep their order.
const trendRank = (one) => (one.known ? 4 : Math.max(Object.keys(TREND_TONES).indexOf(one.trend), 0));
const byTrend = (a, b) => trendRank(a) - trendRank(b);

function toneOf(finding) {
  if (finding.known) return "none";
  if (finding.trend) return TREND_TONES[finding.trend];
  return ["subject", "baseline", "both"].includes(finding.blame) ? finding.blame : finding.source ? "subject" : "other";
}

const blameTag = (finding) => tag(toneOf(finding), blameOf(finding) + (finding.known ? " (known)" : ""));
const variantOf = (finding) => (["default", "*"].includes(finding.variant) || finding.source ? "" : finding.variant);
const dtypeOf = (finding) => (finding.dtype === "*" ? "several dtypes" : finding.dtype);

function remedyOf(finding) {
  if (finding.remedy) return finding.remedy;
  if (finding.remedy_search === "unfinished") return "Unknown: the search ran out of time or was cut short. A larger investigate= gives it more seconds.";
  return finding.remedy_search ? "None found: the search finished, and nothing that it tried passes." : "No search for one is recorded.";
}

function storyRow([lead, ...rest]) {
  const blames = distinct(rest.map(blameOf)).filter((blame) => blame !== blameOf(lead));
  const also = blames.length ? ` (${blames.join("; ")})` : "";
  const more = rest.length > 0 && `${count(rest.length, "more finding")} in ${distinct(rest.map(dtypeOf)).join(", ")}${also}`;
  const note = (text) => text && element("div.muted", text);
  const remedy = lead.remedy ? `Remedy: ${lead.remedy}` : lead.remedy_search === "unfinished" && "The search for a remedy ran out of time";
  return row("td", [
    [link(address({ finding: lead.id }), lead.source ? baseName(lead.source) : opLabel(lead)), note(lead.source && lead.op), note(data.jobs[lead.job].name)],
    blameTag(lead),
    lead.cause,
    lead.reach,
    dtypeOf(lead),
    [element("span.mono", lead.summary), note(lead.details), note([remedy, lead.reason && `Known: ${lead.reason}`, more].filter(Boolean).join(" · "))],
  ]);
}

function whyNoFindings() {
  if (data.findings.some((one) => !one.known) || (state.known && data.findings.length)) return "No finding passes the filters.";
  if (!data.jobs.some((job) => job.judged)) return "Nothing was compared with anything, so this run does not show that any result is right.";
  return data.findings.length ? "There are only known differences." : "Every case that was judged passes.";
}

function storiesSection(findings) {
  if (!findings.length) return section("findings", "Findings", element("p", whyNoFindings()));
  const stories = [...groupBy(findings, (one) => one.story).values()].map((story) => story.sort(byTrend)).sort(([a], [b]) => byTrend(a, b));
  const made = table("table", ["where", "blame", "cause", findings.some((one) => one.reach) && "reach", "dtype", "example"], []);
  const more = paged(made.tBodies[0], stories, storyRow, STORIES_A_PAGE);
  const unlisted = data.unlisted > 0 && muted(`This page leaves out the last ${count(data.unlisted, "finding")}. findings.csv has all.`);
  return section("findings", "Findings, the most important first", made, element("p", more), unlisted);
}

function exampleOf(finding) {
  const { names } = data.jobs[finding.job];
  return [
    ["Input", finding.input],
    [`Result, ${names.subject}`, finding.subject_value],
    [`Result, ${names.baseline}`, finding.baseline_value],
    ["Expected", finding.true_value],
  ].filter(([, value]) => value);
}

// In Markdown, as a tracker takes it.
function bugReport(finding) {
  const job = data.jobs[finding.job];
  const isVersion = ([key]) => /^(opdiff|(subject|baseline) (jaxlib|numpy|XLA_FLAGS))$/.test(key);
  const versions = data.provenance.filter(isVersion).map(([key, ...values]) => [key, values[finding.job]]);
  const list = (pairs) => pairs.filter(([, value]) => value).map(([name, value]) => `- ${name}: \`${value}\``).join("\n");
  const script = finding.script
    ? `\`\`\`python\n${finding.script.trimEnd()}\n\`\`\``
    : finding.repro && `The script is too long for this page. Attach ${finding.repro}.`;
  return [
    `### ${opLabel(finding)} in ${dtypeOf(finding)}: ${blameOf(finding)} (${finding.cause})`,
    finding.summary,
    finding.details,
    list([["Line", finding.source], ["Line of the original", finding.baseline_source], ...exampleOf(finding), ["Workaround", finding.remedy]]),
    "**To reproduce**",
    script,
    finding.reproduces === "False" && "This script did not show the fault when it was tried.",
    `Found by \`${job.command}\`, in the case \`${finding.case_id}\`.`,
    "**Versions**",
    [...job.sides.map((side) => `- ${side}`), list(versions)].join("\n"),
  ].filter(Boolean).join("\n\n");
}

// Only into the report's own folders, whatever the stored results say.
function attachment(text, path) {
  return /^(repro|evidence)\//.test(path ?? "") && link(path.split("/").map(encodeURIComponent).join("/"), text);
}

function reportActions(finding) {
  const text = having({ readOnly: true, value: bugReport(finding), ariaLabel: "Bug report" }, element("textarea"));
  const preview = element("details", element("summary", "Read the bug report"), text);
  const status = having({ role: "status" }, element("span"));
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text.value);
      status.textContent = "Copied.";
    } catch {
      // A browser may deny the clipboard to a local file.
      preview.open = true;
      text.select();
      status.textContent = "Selected. Press Ctrl+C to copy it.";
    }
  };
  const links = [link(address({ ...NO_FILTERS, finding: finding.id }), "Link to this finding"), attachment("Script", finding.repro), attachment("Compiled programs", finding.evidence)];
  return [element("p.actions", having({ onclick: copy }, element("button", "Copy bug report")), links, status), preview];
}

function cardBody(finding) {
  const facts = [
    ...exampleOf(finding).map(([name, value]) => [name, element("code", value)]),
    ["Blame", DIAGNOSES[finding.culprit] && `${finding.culprit}: ${DIAGNOSES[finding.culprit]}`],
    ["Cause", [finding.cause, CAUSES[finding.cause]].filter(Boolean).join(": ")],
    ["Largest error", finding.ulp && `${figure(finding.ulp)} ULP`],
    ["Remedy", (finding.remedy || !finding.known) && remedyOf(finding)],
    ["Known", finding.reason],
    ["Seen in", `${count(finding.cases, "case")}, such as ${finding.case_id}`],
  ];
  return element(
    "div",
    finding.details && element("p", finding.details),
    element("dl", facts.filter(([, value]) => value).map(([name, value]) => [element("dt", name), element("dd", value)])),
    element("div.columns", excerpt(finding.source), excerpt(finding.baseline_source)),
    element("div.columns", stackList("Calls, innermost first", finding.stack), stackList("The original's calls", finding.baseline_stack)),
    reportActions(finding),
  );
}

function card(finding, isOpen) {
  const names = [!isPlain(finding.transform) && finding.transform, variantOf(finding), finding.source && baseName(finding.source), dtypeOf(finding), data.jobs[finding.job].name];
  const heading = [blameTag(finding), element("b", names.filter(Boolean).join(" · ")), tag("none", finding.reach), element("span.mono", finding.summary)];
  const made = having({ open: isOpen }, element("details.finding", element("summary", heading), isOpen && cardBody(finding)));
  made.ontoggle = () => made.children.length === 1 && made.append(cardBody(finding));
  return made;
}

function cardsSection(id, title, findings, lead) {
  const list = element("div");
  const more = paged(list, findings, (one) => card(one, one === lead), CARDS_A_PAGE);
  return findings.length > 0 && section(id, title, list, more);
}
