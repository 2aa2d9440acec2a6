// The header, the two views, and the controls that change the address.
const form = $("filters");

function headline() {
  const fresh = data.jobs.reduce((sum, job) => sum + job.fresh, 0);
  if (fresh) return tag("subject", count(fresh, "finding"));
  if (!data.jobs.some((job) => job.judged)) return tag("other", "nothing was judged");
  const isWhole = data.jobs.every((job) => job.judged && !job.warnings.length);
  return isWhole ? tag("pass", "no findings") : tag("other", "no findings, with warnings");
}

function jobSummary(job) {
  const counts = Object.entries(job.counts);
  const cases = count(counts.reduce((sum, [, number]) => sum + number, 0), "case");
  const side = (line) => element("li", element("b", line.slice(0, line.indexOf(":") + 1)), line.slice(line.indexOf(":") + 1));
  return element(
    "div",
    job.name && element("h3", job.name),
    element("p.verdict", job.verdict),
    element("ul.sides", job.sides.map(side)),
    muted(`${cases}: ${counts.map(([status, number]) => `${number} ${status}`).join(", ")}`),
    job.warnings.length > 0 && element("ul.warnings", job.warnings.map((line) => element("li", line))),
  );
}

function overview(findings) {
  const byCell = groupBy(findings, cellKey);
  const cells = data.cells.filter((cell) => cellPasses(cell, byCell));
  const notes = distinct(shownJobs().flatMap((job) => job.notes));
  return [
    state.finding && element("ul.warnings", element("li", "The finding that this link names is not in this report.")),
    storiesSection(findings),
    codeSections(findings),
    notes.length > 0 && section("notes", "Notes", element("ul", notes.map((note) => element("li", note)))),
    jobsSection(cells, byCell),
    mapSection(cells, byCell),
    tpuSection(cells),
    provenanceSection(),
  ];
}

function chartsSection(op, lead) {
  const cells = data.cells.filter((cell) => cell.op === op && inJob(cell.job) && (!state.dtype || cell.dtype === state.dtype));
  const charts = groupBy(cells, chartName);
  const names = [...charts.keys()];
  const chosen = [state.chart, lead && chartName(lead), "float32", names[0]].find((name) => charts.has(name));
  if (!chosen) return "";
  const choice = (name) => having({ ariaCurrent: name === chosen ? "true" : null }, link(address({ ...state, chart: name }), name));
  return section("errors", `Errors of ${op} in ${chosen}`, names.length > 1 && element("p.choices", names.sort().map(choice)), errorCharts(charts.get(chosen)));
}

// A link to a finding shows it whatever the filters say.
function opView(op, findings, named) {
  const own = findings.filter((one) => one.op === op);
  const lead = named ?? own.find((one) => chartName(one) === state.chart) ?? own[0];
  const rest = own.filter((one) => one !== lead);
  const hidden = data.findings.filter((one) => one.op === op).length - rest.length - (lead ? 1 : 0);
  const all = address({ ...NO_FILTERS, known: "yes", op });
  const isTested = data.cells.some((cell) => cell.op === op);
  return [
    element("p.actions", link(address(), "← Overview"), hidden > 0 && link(all, `Show ${count(hidden, "finding")} that the filters hide`)),
    lead ? cardsSection("lead", opName(op), [lead], lead) : section("lead", opName(op), element("p", hidden ? "No finding passes the filters." : isTested ? "No findings." : "This report has no such op.")),
    chartsSection(op, lead),
    cardsSection("others", `Other findings of ${opName(op)}`, rest),
  ];
}

function render() {
  readAddress();
  const findings = data.findings.filter(findingPasses);
  const named = data.findings.find((one) => one.id === state.finding);
  const op = named?.op ?? state.op;
  for (const name of FILTERS) {
    if (name === "known") form.known.checked = Boolean(state.known);
    else if (form[name].value !== (state[name] ?? "")) form[name].value = state[name] ?? "";
  }
  having({ hidden: !FILTERS.some((name) => state[name]), href: address({ ...state, ...NO_FILTERS }) }, $("clear"));
  $("shown").textContent = $("clear").hidden ? "" : `${findings.length} of ${count(data.findings.length, "finding")}`;
  $("summary").replaceChildren(element("div.columns", shownJobs().map(jobSummary)));
  document.title = op ? `${opName(op)} · opdiff` : `opdiff: ${$("headline").textContent}`;
  document.querySelectorAll(".chart").forEach((box) => Plotly.purge(box));
  $("view").replaceChildren(element("div", op ? opView(op, findings, named) : overview(findings)));
  drawCharts();
  revealGuiltyLines();
}

function offer(name, title, values) {
  const choices = distinct(values).filter((value) => value !== "*").sort();
  form[name].append(new Option(`any ${title}`, ""), ...choices.map((value) => new Option(value, value)));
  form[name].hidden = choices.length < 2;
}

function onFilter(event) {
  const chosen = { ...state, ...NO_FILTERS, ...Object.fromEntries(new FormData(form)) };
  // Back undoes a whole search, and not one letter of it.
  const isTyping = event.target === form.q && state.q;
  history[isTyping ? "replaceState" : "pushState"](null, "", address(chosen));
  render();
}

function onNavigation() {
  const view = () => `${state.op} ${state.finding}`;
  const before = view();
  render();
  // What had the focus is gone, so the keyboard goes on from the new view.
  const isSameView = view() === before;
  (isSameView && document.querySelector(".choices [aria-current]") || $("view")).focus({ preventScroll: true });
  // A place that was left has its scroll position, for Back. A new one starts at the top.
  if (!isSameView) scrollTo(0, history.state?.scrollY ?? 0);
}

function start() {
  $("headline").append(headline());
  offer("dtype", "dtype", [...data.cells, ...data.findings].map((one) => one.dtype));
  offer("culprit", "blame", data.findings.map(blameOf));
  offer("cause", "cause", data.findings.map((one) => one.cause));
  offer("reach", "reach", data.findings.map((one) => one.reach));
  offer("job", "job", data.jobs.map((job) => job.name));
  const known = data.findings.filter((one) => one.known).length;
  $("known-label").textContent = `with ${count(known, "known difference")}`;
  $("known-label").parentElement.hidden = !known;
  form.hidden = $("terms").hidden = !data.jobs.some((job) => job.judged || job.fresh);

  form.onsubmit = (event) => event.preventDefault();
  form.oninput = onFilter;
  $("view").onclick = () => history.replaceState({ scrollY }, "");
  addEventListener("hashchange", onNavigation);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea")) return;
    event.preventDefault();
    form.q.focus();
  });
  // The charts hold their colours, so they are drawn again.
  matchMedia("(prefers-color-scheme: dark)").onchange = render;
  render();
}

start();
