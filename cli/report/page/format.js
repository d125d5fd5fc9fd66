// How the report writes numbers and makes elements. The page's three scripts share one module.

const $ = selector => document.querySelector(selector);

// Children that are strings become text, never markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// What a user has written. Its direction does not spill into the words around it.
const quoted = text => element("bdi", {}, text);

const number = value => value.toLocaleString("en-US");
const plural = (count, noun, nouns = `${noun}s`) => `${number(count)} ${count === 1 ? noun : nouns}`;

function percent(part, whole) {
  const share = whole > 0 ? (100 * part) / whole : 0;
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.00995) return `${(seconds * 1e3).toFixed(seconds < 1e-4 ? 3 : 1)} ms`;
  if (seconds < 0.9995) return `${Math.round(seconds * 1e3)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 9.995 ? 2 : 1)} s`;
  const pair = (count, per, large, small) => `${Math.floor(count / per)} ${large} ${count % per} ${small}`;
  if (seconds < 3599.5) return pair(Math.round(seconds), 60, "min", "s");
  if (seconds < 2 * 86400) return pair(Math.round(seconds / 60), 60, "h", "min");
  return pair(Math.round(seconds / 3600), 24, "d", "h");
}

// The time since the run began, as 1:05.2, 2:01:05 or 3d 2:01:05.
function elapsed(seconds, decimals = 0) {
  const total = Number(seconds.toFixed(decimals));
  const two = value => String(Math.floor(value)).padStart(2, "0");
  const rest = (total % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  if (total < 3600) return `${Math.floor(total / 60)}:${rest}`;
  const days = total < 86400 ? "" : `${Math.floor(total / 86400)}d `;
  return `${days}${Math.floor(total / 3600) % 24}:${two((total / 60) % 60)}:${rest}`;
}

const date = unixSeconds =>
  new Date(unixSeconds * 1e3).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });

// For each kind of fault: its name in a row, and its nouns in a count.
const FAULT_KINDS = {
  death: ["Died", "death"],
  dropout: ["Dropped out", "dropout"],
  non_finite: ["Gradient not finite", "non-finite gradient"],
  damage: ["Damaged state", "damaged state"],
  bad_sample: ["Bad sample", "bad sample"],
  stop: ["Job stopped", "fatal error"],
  failed_step: ["Step failed", "failed step"],
  rollback: ["Went back", "rollback"],
};

function describe({ kind, cause }) {
  const title = element("b", {}, FAULT_KINDS[kind][0]);
  return cause ? [title, ": ", quoted(cause)] : [title];
}
