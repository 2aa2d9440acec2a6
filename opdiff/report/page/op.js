// The page of an op, or of a finding in the user's code.
const OUTCOMES = {
  exact: "Every case that was judged passes.",
  close: "Every case that was judged passes.",
  known: "It has only known differences.",
  recorded: "Its results were only recorded, and nothing was judged. mode=replay holds another run to them.",
  unsupported: "It did not run, so nothing was judged.",
};

// A link from a cell names its chart and its job.
const isChosen = (cell) => (!state.chart || chartName(cell) === state.chart) && (!state.of || data.jobs[cell.job].name === state.of);

// What became of the cells that have no card to say it, with their notes.
function outcomes(cells) {
  const said = (cell) => [!faultsIn(cell).length && OUTCOMES[cell.status], ...(cell.notes ?? [])].filter(Boolean).join(" ");
  const where = (cell) => [chartName(cell), data.jobs[cell.job].name].filter(Boolean).join(" · ");
  return [...groupBy(cells, said)].map(([text, same]) => text && element("p.outcome", element("b", `${same.map(where).sort().join(", ")}: `), text));
}

function chartsSection(op, cells, lead) {
  const charts = groupBy(cells.filter(inColumns), chartName);
  const names = [...charts.keys()];
  const chosen = [state.chart, lead && chartName(lead), "float32", names[0]].find((name) => charts.has(name));
  const drawn = chosen && errorCharts(charts.get(chosen));
  const choice = (name) => having({ ariaCurrent: name === chosen ? "true" : null }, link(address({ ...state, of: "", chart: name }), name));
  const choices = names.length > 1 && element("p.choices", names.sort().map(choice));
  return (drawn || choices) && section("errors", `Errors of ${op} in ${chosen}`, choices, drawn || element("p", "These cases have no errors in ULP to draw."));
}

// A link to a finding or a cell shows it whatever the filters say.
function opView(op, findings, named) {
  const cells = data.cells.filter((cell) => cell.op === op);
  const chosen = cells.filter(isChosen);
  // A port's op says nothing of its finding, so the others beside it are those of the whole port.
  const isOwn = (one) => (named?.title ? one.job === named.job : spansOf(one).some((span) => span.op === op));
  const [all, listed] = [data.findings, findings].map((some) => some.filter(isOwn));
  const inChosen = distinct(chosen.flatMap(findingsIn));
  const candidates = state.chart ? inChosen : all;
  const lead = named ?? candidates.find((one) => listed.includes(one)) ?? candidates[0];
  const rest = listed.filter((one) => one !== lead);
  const hidden = all.filter((one) => one !== lead).length - rest.length;
  const title = named?.title ?? opName(op);
  const isOfOp = !lead?.verdict || lead.kind === "unchecked";
  const told = named && !state.chart ? cells.filter((cell) => findingsIn(cell).includes(named)) : chosen;
  const absent = !lead && !cells.length && element("p", "This run has no case of this op. It was not selected, or has another name.");
  return [
    element("p.actions", link(address(), "← Overview"), hidden > 0 && link(address({ ...state, ...NO_FILTERS, known: "yes" }), `Show ${hidden} more that the filters hide`)),
    section("lead", title, absent, outcomes(told), lead && card(lead, true)),
    isOfOp && chartsSection(op, cells, lead),
    cardsSection("others", named?.title ? "The other findings" : `Other findings of ${title}`, rest),
  ];
}
