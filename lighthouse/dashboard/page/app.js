// Names and reasons come from replicas, so all of them reach the page as text, and none as markup.

const POLL_MS = 1000;
const ROWS_AT_FIRST = 25;
const GONE = ["failed", "left"];
// The order of the rows: what may need a look comes first.
const URGENCY = ["duplicate", "failed", "late", "idle", "straggler", "healing", "starting", "waiting", "standby", "training", "left"];
const READ_ONLY_PREFIX = "stayline-read-";
const ALWAYS_IN_LEGEND = ["failed", "healing", "waiting", "standby", "training"];

const $ = (id) => document.getElementById(id);
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const view = { jobs: [], job: null, timeline: null, allRows: false, refreshes: 0, loginProblem: null };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Leaves text that is already right, so that it can be selected.
function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

function setState(node, state) {
  node.className = `state ${state}`;
  setText(node, state);
}

// Gives `parent` one child for each item. A child outlives a refresh, or a click on it would be lost.
function showRows(parent, items, keyOf, make, fill) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const row = old.get(keyOf(item)) ?? make(item);
    old.delete((row.dataset.key = keyOf(item)));
    fill(row, item);
    if (parent.children[index] !== row) parent.insertBefore(row, parent.children[index] ?? null);
  });
  for (const row of old.values()) row.remove();
}

const fromTemplate = (id) => () => $(id).content.firstElementChild.cloneNode(true);
const clockTime = (agoMs) => new Date(Date.now() - agoMs).toLocaleTimeString([], { hour12: false });

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  return ms < 120_000 ? `${+(ms / 1000).toFixed(1)} s` : `${+(ms / 60_000).toFixed(1)} min`;
}

async function ask(route, query = {}, method = "GET") {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`${route}?${new URLSearchParams(query)}`, {
    method,
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(5000),
  });
  if (reply.ok) return reply;
  throw Object.assign(new Error(await reply.text()), { status: reply.status });
}

function showJob(row, job) {
  const [name, state, ...cells] = row.children;
  row.className = job === view.job ? "selected" : "";
  name.firstChild.href = `#${new URLSearchParams({ job: job.name })}`;
  setText(name.firstChild, job.name);
  setState(state.firstChild, job.state);
  state.title = job.waiting ?? "";
  const training = job.replicas.filter((replica) => replica.state === "training").length;
  [
    `${training} of ${job.replicas.length}`,
    job.step.toLocaleString(),
    job.steps_per_second.toLocaleString([], { maximumSignificantDigits: 3 }),
    job.goodput === null ? "–" : `${(job.goodput * 100).toFixed(1)}%`,
    job.failures,
    job.quorum ?? "–",
  ].forEach((text, index) => setText(cells[index], text));
}

function stateOf({ state, healing, slowdown }) {
  if (healing) return "healing";
  return state === "training" && slowdown ? "straggler" : state;
}

// Those that are connected, and those that have gone within the timeline's span.
function replicasOf(job, timeline) {
  const changes = new Map(timeline.replicas.map((replica) => [replica.name, replica.changes]));
  const replicas = job.replicas.map((replica) => ({
    ...replica,
    state: stateOf(replica),
    changes: replica.state === "duplicate" ? [] : changes.get(replica.name) ?? [],
  }));
  for (const { name } of replicas) changes.delete(name);
  for (const [name, own] of changes) {
    if (GONE.includes(own.at(-1).phase)) replicas.push({ name, state: own.at(-1).phase, changes: own });
  }
  return replicas.sort((a, b) => byName(a.name, b.name));
}

const keyOfReplica = ({ name, state }) => `${state === "duplicate"} ${name}`;

function showLane(lane, changes) {
  const spanMs = $("span").value * 1000;
  const place = (agoMs) => Math.max(0, 1 - agoMs / spanMs) * 100;
  showRows(lane, [...changes.keys()], String, () => element("i"), (bar, index) => {
    const { ago_ms: from, phase, reason } = changes[index];
    const to = changes[index + 1]?.ago_ms ?? 0;
    bar.className = phase;
    bar.title = `${clockTime(from)} ${phase}, for ${duration(from - to)}${reason ? `: ${reason}` : ""}`;
    bar.style.left = `${place(from)}%`;
    bar.style.width = `${place(to) - place(from)}%`;
  });
}

function showReplica(row, replica) {
  const [name, state, step, heard, timeline, buttons] = row.children;
  const gone = GONE.includes(replica.state);
  setText(name, (name.title = row.dataset.name = replica.name));
  setState(state.firstChild, replica.state);
  state.title = replica.slowdown
    ? `takes ${replica.slowdown.toFixed(1)} times as long as the others`
    : replica.changes.at(-1)?.reason ?? "";
  setText(step, replica.step?.toLocaleString() ?? "");
  setText(heard, gone ? "" : duration(replica.silent_ms));
  showLane(timeline.firstChild, replica.changes);
  for (const button of buttons.children) button.disabled = gone || replica.state === "duplicate";
}

function showMap(replicas) {
  showRows($("map"), replicas, keyOfReplica, () => element("i"), (cell, { name, state }) => {
    Object.assign(cell, { className: state, title: `${name}: ${state}` }).dataset.name = name;
  });
  const counts = URGENCY.map((state) => [state, replicas.filter((r) => r.state === state).length]);
  $("legend").replaceChildren(
    ...counts
      .filter(([state, count]) => count > 0 || ALWAYS_IN_LEGEND.includes(state))
      .map(([state, count]) => element("span", { className: `state ${state}` }, `${count} ${state}`)),
  );
}

function showTable(replicas) {
  const filter = $("filter").value.trim().toLowerCase();
  const failures = ({ changes }) => changes.filter(({ phase }) => phase === "failed").length;
  const rows = replicas.filter((r) => r.name.toLowerCase().includes(filter) || r.state === filter);
  if (rows.length > ROWS_AT_FIRST) {
    rows.sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state) || failures(b) - failures(a));
  }
  const shown = view.allRows ? rows : rows.slice(0, ROWS_AT_FIRST);
  showRows($("replicas"), shown, keyOfReplica, fromTemplate("replica-row"), showReplica);
  $("more").hidden = shown.length === rows.length;
  setText($("more"), `Show all ${rows.length}`);
  const marks = [1, 0.75, 0.5, 0.25].map((share) => `−${duration(share * $("span").value * 1000)}`);
  $("axis").replaceChildren(...[...marks, "now"].map((text) => element("span", {}, text)));
}

function showLog(log) {
  const lines = log.toReversed();
  const make = () => element("li", {}, element("time"), element("span"));
  showRows($("log"), [...lines.keys()], String, make, (item, index) => {
    setText(item.firstChild, clockTime(lines[index].ago_ms));
    setText(item.lastChild, lines[index].text);
  });
}

function show() {
  showRows($("jobs"), view.jobs, (job) => job.name, fromTemplate("job-row"), showJob);
  $("empty").hidden = view.jobs.length > 0;
  $("job").hidden = !view.job;
  if (!view.job) return;
  setText($("name"), view.job.name);
  setText($("waiting"), view.job.waiting ? `Held up: ${view.job.waiting}` : "");
  const replicas = replicasOf(view.job, view.timeline);
  showMap(replicas);
  showTable(replicas);
  showLog(view.timeline.log);
}

function showProblem(error) {
  const locked = error?.status === 401;
  $("login").hidden = !locked;
  if (locked || !error) document.querySelector("main").hidden = locked;
  if (locked) setText($("problem"), view.loginProblem ?? (sessionStorage.getItem("token") ? "That is not its token or key." : ""));
  else if (error?.status === 403) setText($("problem"), error.message);
  else setText($("problem"), error ? `Out of date: the lighthouse does not answer (${error.message})` : "");
}

async function refresh() {
  const number = ++view.refreshes;
  try {
    const { jobs } = await (await ask("status")).json();
    const wanted = new URLSearchParams(location.hash.slice(1)).get("job") ?? view.job?.name;
    const job = jobs.find((j) => j.name === wanted) ?? jobs.find((j) => j.replicas.length) ?? jobs[0];
    const timeline = job && (await (await ask("timeline", { job: job.name, span: $("span").value })).json());
    if (number !== view.refreshes) return;
    Object.assign(view, { jobs, job, timeline });
    showProblem(null);
    show();
  } catch (error) {
    if (number === view.refreshes) showProblem(error);
  }
}

function confirmDismissal(action, job, replica) {
  const kill = action === "kill";
  const effect = kill ? "It ends at once, and the others retry the step." : "It leaves after its next step.";
  setText($("proceed"), kill ? "Kill" : "Drain");
  setText($("question"), `${$("proceed").textContent} ${replica} of ${job}? ${effect}`);
  setText($("answer"), "");
  $("forcing").hidden = kill;
  $("force").checked = false;
  $("proceed").onclick = async () => {
    try {
      await ask(action, { job, replica, force: $("force").checked }, "POST");
      $("confirm").close();
      refresh();
    } catch (error) {
      setText($("answer"), error.message);
    }
  };
  $("confirm").showModal();
}

$("replicas").onclick = ({ target }) => {
  if (target.matches("button")) confirmDismissal(target.value, view.job.name, target.closest("tr").dataset.name);
};
$("map").onclick = ({ target }) => {
  $("filter").value = target.dataset.name ?? "";
  show();
};
$("more").onclick = () => {
  view.allRows = true;
  show();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  const secret = $("token").value.trim();
  // A context is secure over HTTPS and on loopback. Elsewhere the token must not leave the browser.
  const safe = window.isSecureContext || secret.startsWith(READ_ONLY_PREFIX);
  view.loginProblem = safe ? null : "Not sent, as this connection is not encrypted. Give the key that `stayline key` prints.";
  if (safe) sessionStorage.setItem("token", secret);
  $("token").value = "";
  refresh();
};
if (!window.isSecureContext) setText($("wanted"), "This lighthouse needs the key that `stayline key` prints");
$("cancel").onclick = () => $("confirm").close();
$("filter").oninput = show;
$("span").onchange = window.onhashchange = refresh;

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
