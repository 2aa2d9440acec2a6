// The header, the two views, and the controls that change the address.
const form = $("filters");

function headline() {
  const tags = (tones) => Object.entries(tones).filter(([kind]) => totalOf(kind)).map(([kind, tone]) => tag(tone, countOf(totalOf(kind), kind)));
  const others = tags({ unchecked: "other", improvement: "pass" });
  if (totalOf("finding")) return [...tags({ finding: "subject" }), ...others];
  if (!data.jobs.some((job) => job.judged)) return [tag("other", "nothing was judged"), ...others];
  const isWhole = data.jobs.every((job) => job.judged && !job.warnings.length);
  return [isWhole ? tag("pass", "no findings") : tag("other", "no findings, with warnings"), ...others];
}

// Only the terms that this report uses.
function showTerms() {
  const isUsed = {
    ulp: data.cells.some(hasErrors) || data.findings.some((one) => one.largest),
    blame: data.findings.some((one) => !one.verdict && !one.trend),
    cause: data.findings.some((one) => one.cause),
    reach: data.findings.some((one) => one.reach),
  };
  for (const term of $("terms").children) term.hidden = !isUsed[term.dataset.term];
}

function jobSummary(job) {
  const counts = Object.entries(job.counts);
  const cases = count(counts.reduce((sum, [, number]) => sum + number, 0), "case");
  const side = (line) => element("li", element("b", line.slice(0, line.indexOf(":") + 1)), line.slice(line.indexOf(":") + 1));
  return element(
    "div",
    job.name && element("h3", job.name),
    element("p.verdict", job.verdict),
    // A port's notes say how much its verdict rests on.
    job.kind === "port" && job.notes.map((note) => element("p", note)),
    element("ul.sides", job.sides.map(side)),
    job.kind !== "port" && muted(`${cases}: ${counts.map(([status, number]) => `${number} ${status}`).join(", ")}`),
    job.warnings.length > 0 && element("ul.warnings", job.warnings.map((line) => element("li", line))),
  );
}

function overview(findings) {
  const listed = new Set(findings);
  const cells = data.cells.filter((cell) => cellPasses(cell, listed));
  const notes = distinct(shownJobs().flatMap((job) => (job.kind === "port" ? [] : job.notes)));
  return [
    state.finding && element("ul.warnings", element("li", "The finding that this link names is not in this report.")),
    storiesSection(findings),
    codeSections(),
    notes.length > 0 && section("notes", "Notes", element("ul", notes.map((note) => element("li", note)))),
    jobsSection(cells),
    mapSection(cells, findings),
    tpuSection(cells),
    provenanceSection(),
  ];
}

// Each kind against the total that the headline gives for it.
function shownCounts(findings) {
  const kinds = Object.keys(KINDS).filter((kind) => totalOf(kind) && (kind !== "known" || state.known));
  return kinds.map((kind) => `${findings.filter((one) => one.kind === kind).length} of ${countOf(totalOf(kind), kind)}`).join(", ");
}

function render() {
  readAddress();
  const findings = data.findings.filter(findingPasses);
  const named = data.findings.find((one) => one.id === state.finding);
  const op = state.op ?? named?.op;
  for (const name of FILTERS) {
    if (name === "known") form.known.checked = Boolean(state.known);
    else if (form[name].value !== (state[name] ?? "")) form[name].value = state[name] ?? "";
  }
  having({ hidden: !FILTERS.some((name) => state[name]), href: address({ ...state, ...NO_FILTERS }) }, $("clear"));
  $("shown").textContent = $("clear").hidden ? "" : shownCounts(findings);
  $("summary").replaceChildren(element("div.columns", shownJobs().map(jobSummary)));
  document.title = op ? `${named?.title ?? opName(op)} · opdiff` : `opdiff: ${$("headline").textContent}`;
  eraseCharts($("view"));
  $("view").replaceChildren(element("div", op ? opView(op, findings, named) : overview(findings)));
  drawCharts();
  revealGuiltyLines();
  shownAddress = location.hash;
}

function offer(name, title, values) {
  const choices = distinct(values).filter((value) => value !== "*").sort();
  form[name].append(new Option(`any ${title}`, ""), ...choices.map((value) => new Option(value, value)));
  form[name].hidden = choices.length < 2;
}

function onFilter(event) {
  const isSearch = event.target === form.q;
  // A search is of the whole report, so it leads to the overview.
  const chosen = { ...(isSearch ? {} : state), ...NO_FILTERS, ...Object.fromEntries(new FormData(form)) };
  // Back undoes a whole search, and not one letter of it.
  const isTyping = isSearch && state.q && !state.op && !state.finding;
  if (!isTyping) rememberPlace();
  history[isTyping ? "replaceState" : "pushState"](null, "", address(chosen));
  render();
}

function onNavigation() {
  const view = () => `${state.op} ${state.finding}`;
  const before = view();
  render();
  if (history.state) return restorePlace(history.state);
  // What had the focus is gone, so the keyboard goes on from the new view.
  const isSameView = view() === before;
  (isSameView && document.querySelector(".choices [aria-current]") || $("view")).focus({ preventScroll: true });
  if (!isSameView) scrollTo(0, 0);
}

function start() {
  $("headline").append(...headline().flatMap((one, at) => (at ? [" ", one] : [one])));
  showTerms();
  offer("dtype", "dtype", [...data.cells, ...data.findings].map((one) => one.dtype));
  offer("culprit", "blame", data.findings.flatMap((one) => one.blames));
  offer("cause", "cause", data.findings.map((one) => one.cause));
  offer("reach", "reach", data.findings.map((one) => one.reach));
  offer("job", "job", data.jobs.map((job) => job.name));
  $("known-label").textContent = `with ${countOf(totalOf("known"), "known")}`;
  $("known-label").parentElement.hidden = !totalOf("known");
  form.hidden = !data.findings.length && !data.cells.some((cell) => cell.status !== "recorded");

  form.onsubmit = (event) => event.preventDefault();
  form.oninput = onFilter;
  keepPlaces();
  addEventListener("hashchange", onNavigation);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea")) return;
    event.preventDefault();
    form.q.focus();
  });
  // The charts hold their colours, so they are drawn again.
  matchMedia("(prefers-color-scheme: dark)").onchange = onNavigation;
  render();
  if (history.state) restorePlace(history.state);
}

start();
