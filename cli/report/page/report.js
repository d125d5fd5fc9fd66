// Fills the report's page from the JSON that page.cc has put into it.

const run = JSON.parse($("#data").textContent);
const faultCount = Object.values(run.totals.faults).reduce((sum, count) => sum + count, 0);
const costOf = ({ pause, healing, lost }) => pause + healing + lost;
const cell = (className, ...children) => element("td", { className }, ...children);
const row = (...cells) => element("tr", {}, ...cells);

const PARTS = {
  training: ["Training", "steps that were kept"],
  recovering: ["Recovering", "the job stood still after a fault, or while that replica healed"],
  lost: ["Lost steps", "steps that were done, and then rolled back"],
  resizing: ["Resizing", "the job stood still while a replica joined or drained"],
  starting: ["Starting", "before the first step: imports, setting up, loading a checkpoint"],
  ending: ["Ending", "after the last step: saving, and the rest of the program"],
  stopped: ["Stopped", "between the end of a run and its resumption"],
};
const EXIT_DRAINED = 75;
const ROWS_AT_A_TIME = 50;

function showHeader() {
  $("#job").textContent = run.job ?? "Training run";
  document.title = `${$("#job").textContent}: Stayline report`;
  $("#when").textContent = `${date(run.begin)}, ${plural(run.replicas, "replica")}`;
  const { ending } = run;
  if (ending?.cause === "finished") {
    Object.assign($("#outcome"), { className: "good", textContent: "finished" });
  } else if (ending) {
    const failed = { className: "bad", textContent: `ended with status ${ending.status}` };
    Object.assign($("#outcome"), ending.status === EXIT_DRAINED ? { textContent: "drained" } : failed);
    $("#ending").append("It stopped before its end. The cause: ", quoted(ending.cause));
  } else if (run.has_launcher) {
    $("#outcome").textContent = "still running, or killed";
  } else {
    $("#outcome").hidden = true;
  }
  $("#notes").append(...run.notes.map(note => element("li", {}, note)));
  $("#logs").append("Made from ", ...run.logs.flatMap((log, i) => [i ? ", " : "", quoted(log)]));
}

function showFigures() {
  const { spent, totals, wall } = run;
  const kinds = Object.entries(totals.faults)
    .sort(([, a], [, b]) => b - a)
    .map(([kind, count]) => plural(count, FAULT_KINDS[kind][1]));
  const reached = run.progress.at(-1)?.[1] ?? 0;
  const aboutSteps = [
    run.step_time > 0 && `${duration(run.step_time)} each`,
    reached > run.steps && `up to step ${number(reached)}`,
  ];
  const figures = [
    ["Steps", number(run.steps), aboutSteps.filter(Boolean).join(", ")],
    ["Wall time", duration(wall), spent.stopped > 0 ? `${duration(spent.stopped)} of it stopped` : ""],
    ["Spent training", percent(spent.training, wall), duration(spent.training)],
    ["Faults", number(faultCount), kinds.join(", ")],
    [
      "Cost of faults",
      duration(spent.recovering + spent.lost),
      `${plural(totals.retried_steps, "step")} retried, ${number(totals.lost_steps)} lost`,
    ],
  ];
  for (const [name, value, detail] of figures) {
    const parts = [["dt", "", name], ["dd", "value", value], ["dd", "aside", detail]];
    $("#figures").append(element("div", {}, ...parts.map(([tag, className, text]) => element(tag, { className }, text))));
  }
}

function showLegend() {
  const keys = [STATES[3], STATES[1], STATES[2], ["fault", "fault, and its pause"]];
  if (run.checkpoints.length > 0) keys.push(["checkpoint", "checkpoint"]);
  if (run.stops.length > 0) keys.push(["stopped", "stopped"]);
  $("#legend").append(...keys.map(([tone, text]) => element("span", { className: `key ${tone}` }, text)));
  $("#lanes-note").textContent = [
    "Beside each lane is the share of the run for which that replica was in the job.",
    run.lanes.length < run.replicas && `Only ${number(run.lanes.length)} of the replicas have a lane.`,
    run.lanes.some(({ sampled }) => sampled) && "Lanes with very many changes show a sample of them.",
  ].filter(Boolean).join(" ");
}

function showTimeSpent() {
  const figures = seconds => [cell("number", duration(seconds)), cell("number", percent(seconds, run.wall))];
  for (const [part, [name, meaning]] of Object.entries(PARTS)) {
    const seconds = run.spent[part];
    if (seconds <= 0) continue;
    const piece = element("i", { className: part, title: `${name}: ${duration(seconds)}` });
    piece.style.flexGrow = (1000 * seconds) / run.wall;
    $("#bar").append(piece);
    $("#spent tbody").append(row(cell(`key ${part}`, name), cell("prose aside", meaning), ...figures(seconds)));
  }
  $("#spent tfoot").append(row(cell("", "Wall time"), cell(""), ...figures(run.wall)));
}

// Causes that differ only in their numbers are one. Faults that struck together share the cost.
function showCauses() {
  const causes = new Map();
  for (const incident of run.incidents) {
    for (const fault of incident.faults) {
      const key = fault.kind + fault.cause.replace(/\d+/g, "0");
      if (!causes.has(key)) causes.set(key, { fault, count: 0, cost: 0 });
      causes.get(key).count += 1;
      causes.get(key).cost += costOf(incident) / incident.faults.length;
    }
  }
  $("#causes").hidden = run.incidents.length <= 10;
  for (const { fault, count, cost } of [...causes.values()].sort((a, b) => b.cost - a.cost).slice(0, 8)) {
    const what = cell("prose", element("div", {}, ...describe(fault)));
    $("#causes tbody").append(row(what, cell("number", number(count)), cell("number", duration(cost))));
  }
}

// A row for each fault, and beside them their common cost.
function incidentRows(incident, timeline) {
  const rows = incident.faults.map(fault => {
    const zoom = () => {
      const length = Math.max(incident.pause, fault.away ?? 0, 5 * run.step_time, 0.05);
      timeline.show(fault.time - length, fault.time + 2 * length);
      $("#timeline").scrollIntoView({ block: "center" });
    };
    const title = `${date(run.begin + fault.time)}. Click to zoom in on it.`;
    return row(
      cell("", element("button", { title, onclick: zoom }, elapsed(fault.time, 1))),
      cell("number", number(fault.step)),
      Object.assign(cell("name", quoted(fault.replica)), { title: fault.replica }),
      cell("prose", element("div", {}, ...describe(fault))),
      cell("number", fault.away === null ? "" : duration(Math.max(0, fault.away))),
    );
  });
  const cost = cell("number", duration(costOf(incident)));
  cost.title = `Pause ${duration(incident.pause)}, healing ${duration(incident.healing)}, lost steps ${duration(incident.lost)}`;
  if (rows.length > 1) cost.append(element("small", {}, "together"));
  for (const shared of [cost, cell("number", number(incident.retried_steps)), cell("number", number(incident.lost_steps))]) {
    rows[0].append(Object.assign(shared, { rowSpan: rows.length }));
  }
  return element("tbody", {}, ...rows);
}

function showFaults(timeline) {
  const listed = timeline.faults.length;
  $("#faults-note").textContent = [
    faultCount === 0 && "There were none.",
    listed < faultCount && `These are the costliest ${number(listed)} of ${number(faultCount)}.`,
    !run.has_launcher && run.totals.faults.dropout &&
      "Only the log in a run's folder says why a replica has left, so here a drain counts as a dropout too.",
  ].filter(Boolean).join(" ");
  $("#faults").hidden = faultCount === 0;
  $("#order-choice").hidden = run.incidents.length < 2;

  const orders = { time: (a, b) => a.faults[0].time - b.faults[0].time, cost: (a, b) => costOf(b) - costOf(a) };
  let unshown = [];
  const showMore = () => {
    $("#faults").append(...unshown.splice(0, ROWS_AT_A_TIME).map(incident => incidentRows(incident, timeline)));
    $("#more").hidden = unshown.length === 0;
  };
  const showFirst = () => {
    $("#faults").replaceChildren($("#faults thead"));
    unshown = run.incidents.toSorted(orders[$("#order").value]);
    showMore();
  };
  $("#more").onclick = showMore;
  $("#order").onchange = showFirst;
  showFirst();
}

showHeader();
showFigures();
showLegend();
showTimeSpent();
showCauses();
const timeline = new Timeline(run);
showFaults(timeline);
timeline.show(...timeline.whole);  // Again, since the page may have gained a scroll bar.
