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
const TREND_TONES = { "got worse": "subject", "got better": "pass" };
// What each kind is counted as, in the singular and the plural.
const KINDS = {
  finding: ["finding", "findings"],
  unchecked: ["unchecked", "unchecked"],
  improvement: ["improvement", "improvements"],
  known: ["known difference", "known differences"],
};
const countOf = (number, kind) => `${number.toLocaleString("en")} ${KINDS[kind][Number(number !== 1)]}`;
const totalOf = (kind) => data.jobs.reduce((sum, job) => sum + (job.tally[kind] ?? 0), 0);

function toneOf(finding) {
  if (finding.kind === "known") return "none";
  if (finding.kind === "unchecked") return "other";
  if (finding.trend) return TREND_TONES[finding.trend] ?? "other";
  return ["subject", "baseline", "both"].includes(finding.blame) ? finding.blame : finding.source ? "subject" : "other";
}

const blameTag = (finding) => tag(toneOf(finding), finding.label + (finding.kind === "known" ? " (known)" : ""));
const variantOf = (finding) => (["default", "*"].includes(finding.variant) || finding.source || finding.title ? "" : finding.variant);
const dtypeOf = (finding) => (finding.dtype === "*" ? "several dtypes" : finding.dtype);
const nameOf = (finding) => finding.title ?? opLabel(finding);
// The example of a finding that spans several cells is from one of them, and that of an improvement is the old error.
const exampleIn = (finding) => (finding.spans ? `In ${finding.case_id}: ` : finding.trend === "got better" && !finding.source && "In the dump: ");
const summaryOf = (finding) => [finding.change && element("div", element("b", finding.change)), element("span.mono", exampleIn(finding), finding.summary)];
const nextStep = (finding) => (finding.remedy ? ["Remedy", finding.remedy] : ["What to do", finding.action]);

// The example has the tamest input, and the map the largest error.
const hasLargerError = (finding) => finding.cause === "accuracy" && finding.largest && !finding.verdict && !finding.change && parseFloat(finding.summary) < parseFloat(finding.largest);

function storyRow([lead, ...rest], columns) {
  const labels = distinct(rest.map((one) => one.label)).filter((label) => label !== lead.label);
  const also = labels.length ? ` (${labels.join("; ")})` : "";
  const more = rest.length > 0 && `${rest.length} more in ${distinct(rest.map(dtypeOf)).join(", ")}${also}`;
  const note = (text) => text && element("div.muted", text);
  // An op's advice is much the same for all ops, so it is left to the card.
  const isTold = lead.remedy || lead.source || lead.verdict;
  return row("td", [
    [link(address({ finding: lead.id }), lead.source ? baseName(lead.source) : nameOf(lead)), note(lead.source && nameOf(lead)), note(data.jobs[lead.job].name)],
    blameTag(lead),
    ...columns.map((name) => lead[name]),
    dtypeOf(lead),
    [summaryOf(lead), note(hasLargerError(lead) && `Largest error: ${lead.largest}`), note(lead.details), isTold && element("div", nextStep(lead).join(": ")), note([lead.reason && `Known: ${lead.reason}`, more].filter(Boolean).join(" · "))],
  ]);
}

function whyNoFindings() {
  if (data.findings.some((one) => state.known || one.kind !== "known")) return "No finding passes the filters.";
  if (!data.jobs.some((job) => job.judged)) return "Nothing was compared with anything, so this run does not show that any result is right.";
  return data.findings.length ? "There are only known differences." : "Every case that was judged passes.";
}

function storiesSection(findings) {
  if (!findings.length) return section("findings", "Findings", element("p", whyNoFindings()));
  const columns = ["cause", "reach"].filter((name) => findings.some((one) => one[name]));
  const made = table("table", ["where", findings.some((one) => one.source || one.title || one.trend) ? "verdict" : "blame", ...columns, "dtype", "example"], []);
  const more = paged(made.tBodies[0], [...groupBy(findings, (one) => one.story).values()], (story) => storyRow(story, columns), STORIES_A_PAGE);
  const unlisted = data.unlisted > 0 && muted(`This page leaves out the last ${count(data.unlisted, "finding")}. findings.csv has all.`);
  return section("findings", "Findings, the most important first", made, element("p", more), unlisted);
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
    `### ${nameOf(finding)} in ${dtypeOf(finding)}: ${finding.label}${finding.cause ? ` (${finding.cause})` : ""}`,
    finding.change,
    finding.summary,
    finding.details,
    list([["Line", finding.source], ["Line of the original", finding.baseline_source], ...(finding.example ?? []), ["Workaround", finding.remedy]]),
    "**To reproduce**",
    script,
    finding.reproduces === "False" && "This script did not show the fault when it was tried.",
    `Found by \`${job.command}\`, in the case \`${finding.case_id}\`.`,
    "**Versions**",
    [...job.sides.map((side) => `- ${side}`), list(versions)].join("\n"),
  ].filter(Boolean).join("\n\n");
}

// The page holds the script, so that it is there when the page is sent alone.
function scriptParts(finding) {
  if (!finding.script) return [];
  const href = `data:text/x-python;charset=utf-8,${encodeURIComponent(finding.script.toWellFormed())}`;
  const download = having({ download: baseName(finding.repro) }, link(href, "Download the script"));
  return [download, element("details", element("summary", "Read the script"), scrolling(element("pre", finding.script)))];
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
  const [download, script] = scriptParts(finding);
  const own = link(address({ ...NO_FILTERS, finding: finding.id }), "Link to this finding");
  return [element("p.actions", having({ onclick: copy }, element("button", "Copy bug report")), own, download, status), script, preview];
}

function cardBody(finding) {
  const job = data.jobs[finding.job];
  const inFolder = (path) => path && [element("code", path), " in the report's folder"];
  const facts = [
    ...(finding.example ?? []).map(([name, value]) => [name, element("code", value)]),
    ["Verdict", finding.meaning && `${finding.verdict}: ${finding.meaning}`],
    ["Cause", [finding.cause, CAUSES[finding.cause]].filter(Boolean).join(": ")],
    [finding.trend === "got better" ? "Largest error in the dump" : "Largest error", finding.largest],
    ["Known", finding.reason],
    ["Seen in", !finding.title && `${count(finding.cases, "case")}, such as ${finding.case_id}`],
    ["Script", !finding.script && inFolder(finding.repro)],
    ["Compiled programs", inFolder(finding.evidence)],
  ];
  const [heading, step] = nextStep(finding);
  // No single op is at fault, so the op's own charts would be flawless.
  const growth = finding.verdict === "formula" && job.growth.length > 0 && element("div.growth", element("h3", "The error through the run"), growthChart(job, [finding]));
  return element(
    "div",
    finding.details && element("p", finding.details),
    element("dl", facts.filter(([, value]) => value).map(([name, value]) => [element("dt", name), element("dd", value)])),
    element("p.next", element("b", `${heading}: `), step),
    element("div.columns", excerpt(finding.source, finding), excerpt(finding.baseline_source, finding), growth),
    element("div.columns", stackList("Calls, innermost first", finding.stack), stackList("The original's calls", finding.baseline_stack)),
    reportActions(finding),
  );
}

function card(finding, isOpen) {
  const place = finding.source && `${nameOf(finding)} at ${baseName(finding.source)}`;
  const names = [!isPlain(finding.transform) && finding.transform, variantOf(finding), place, dtypeOf(finding), data.jobs[finding.job].name];
  const heading = [blameTag(finding), element("b", names.filter(Boolean).join(" · ")), tag("none", finding.reach), summaryOf(finding)];
  const made = having({ open: isOpen }, element("details.finding", element("summary", heading)));
  // Only an open card has a body, which keeps a long list quick.
  made.ontoggle = () => {
    const body = made.children[1];
    if (made.open && !body) made.append(cardBody(finding));
    if (!made.open && body) {
      eraseCharts(body);
      body.remove();
    }
    if (made.isConnected) drawCharts();
  };
  made.ontoggle();
  return made;
}

function cardsSection(id, title, findings, lead) {
  const list = element("div");
  const more = paged(list, findings, (one) => card(one, one === lead), CARDS_A_PAGE);
  return findings.length > 0 && section(id, title, list, more);
}
