// The report's timeline: committed steps over time, and under that a lane for each replica. All
// shapes of one colour are one SVG path, so that a long run draws as quickly as a short one.

// In the order of ReplicaState, in history.h.
const STATES = [
  ["absent", "not running"],
  ["waiting", "up, but not training"],
  ["healing", "healing"],
  ["training", "training"],
  ["down", "dead"],
];
const CHART = { height: 250, top: 30, bottom: 222, right: 56 };
const TIME_TICKS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
  .concat([1, 2, 5, 10, 15, 30].map(minutes => minutes * 60), [1, 2, 3, 6, 12].map(hours => hours * 3600));

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

const path = (classes, pieces) => shape("path", { class: classes, d: pieces.join("") });

// The least of 1, 2, 5, 10, 20 ... that is at least `least`.
function roundUp(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map(factor => factor * power).find(value => value >= least);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
}

class Timeline {
  constructor(run) {
    this.run = run;
    this.faults = run.incidents.flatMap(incident => incident.faults);
    const byName = new Intl.Collator("en", { numeric: true });
    this.lanes = run.lanes.toSorted((a, b) => byName.compare(a.name, b.name));
    this.laneHeight = this.lanes.length > 16 ? 16 : 24;
    this.whole = [0, Math.max(run.wall, 0.001)];
    $("#names").append(...this.lanes.map(({ name }) => element("div", { title: name }, quoted(name))));
    $("#names").style.lineHeight = `${this.laneHeight}px`;
    this.widestName = $("#names").offsetWidth;

    const area = $("#timeline");
    area.onpointerdown = event => (this.dragFrom = this.timeAt(event));
    area.onpointermove = event => this.point(event);
    area.onpointerup = event => this.endDrag(event);
    area.onpointerleave = event => {
      this.endDrag(event);
      $("#cursor").hidden = $("#tooltip").hidden = true;
    };
    $("#zoom-out").onclick = () => this.show(...this.whole);
    addEventListener("resize", () => this.show(this.from, this.to));
    this.show(...this.whole);
  }

  show(from, to) {
    [this.from, this.to] = [Math.max(from, 0), Math.min(to, this.whole[1])];
    const zoomed = this.from > 0 || this.to < this.whole[1];
    [$("#zoom-out").hidden, $("#zoom-hint").hidden] = [!zoomed, zoomed];
    this.width = $("#timeline").clientWidth;
    this.left = Math.max(72, Math.min(this.widestName + 12, this.width / 5));
    this.right = this.width - CHART.right;
    this.drawProgress();
    this.drawLanes();
  }

  x(time) {
    const share = (time - this.from) / (this.to - this.from);
    return Math.round(10 * (this.left + share * (this.right - this.left))) / 10;
  }

  timeAt({ clientX }) {
    const x = clientX - $("#timeline").getBoundingClientRect().left;
    const share = Math.min(1, Math.max(0, (x - this.left) / (this.right - this.left)));
    return this.from + share * (this.to - this.from);
  }

  isShown(time) {
    return time >= this.from && time <= this.to;
  }

  // The part of a span of time that is in view, as a piece of a path.
  box(begin, end, top, height, leastWidth = 0) {
    if (end < this.from || begin > this.to) return "";
    const left = this.x(Math.max(begin, this.from));
    const right = Math.max(this.x(Math.min(end, this.to)), left + leastWidth);
    return `M${left},${top}H${right}v${height}H${left}z`;
  }

  stepsAt(time) {
    const points = this.run.progress;
    const next = points.findIndex(([t]) => t > time);
    if (next <= 0) return points.at(next)?.[1] ?? 0;
    const [[t0, s0], [t1, s1]] = [points[next - 1], points[next]];
    return s0 + ((s1 - s0) * (time - t0)) / (t1 - t0);
  }

  pauses(top, height) {
    return this.run.incidents
      .filter(({ pause }) => pause > 0)
      .map(({ paused_at, pause }) => this.box(paused_at, paused_at + pause, top, height));
  }

  drawProgress() {
    const { top, bottom, height } = CHART;
    const edge = time => [time, this.stepsAt(time)];
    const points = [edge(this.from), ...this.run.progress.filter(([t]) => this.isShown(t)), edge(this.to)];
    const steps = points.map(([, step]) => step);
    const unit = roundUp((Math.max(...steps) - Math.min(...steps)) / 5);
    const low = Math.floor(Math.min(...steps) / unit) * unit;
    const high = Math.max(low + unit, ...steps);
    const y = step => (bottom - ((step - low) / (high - low)) * (bottom - top)).toFixed(1);
    const curve = `M${points.map(([time, step]) => `${this.x(time)},${y(step)}`).join("L")}`;

    const least = ((this.to - this.from) * 100) / (this.right - this.left);
    const tick = TIME_TICKS.find(span => span >= least) ?? roundUp(least / 86400) * 86400;
    const decimals = Math.max(0, -Math.floor(Math.log10(tick)));
    const label = (x, at, anchor, text) => shape("text", { x, y: at, "text-anchor": anchor }, text);
    const faults = this.faults.filter(({ time }) => this.isShown(time));
    const checkpoints = this.run.checkpoints.filter(([time]) => this.isShown(time));
    // Markers give way to thin lines where they would merge.
    const marker = faults.length > 150 ? "v8h0.3v-8z" : "m-4,0h8l-4,8z";
    const saved = checkpoints.length > 100 ? "v-5h1v5z" : "m0,-4l4,4l-4,4l-4,-4z";

    $("#progress").setAttribute("height", height);
    $("#progress").replaceChildren(
      label(this.left - 10, 16, "end", "steps"),
      ...multiples(unit, low, high).flatMap(step => [
        path("grid", [`M${this.left},${y(step)}H${this.right}`]),
        label(this.left - 10, Number(y(step)) + 4, "end", number(step)),
      ]),
      ...multiples(tick, this.from, this.to).flatMap(time => [
        path("grid", [`M${this.x(time)},${bottom}v5`]),
        label(this.x(time), bottom + 18, "middle", tick < 86400 ? elapsed(time, decimals) : `${time / 86400} d`),
      ]),
      path("training area", [curve, `V${bottom}H${this.left}z`]),
      path("stopped band", this.run.stops.map(([begin, end]) => this.box(begin, end, top - 10, bottom - top + 10))),
      path("recovering band", this.pauses(top - 10, bottom - top + 10)),
      path("training curve", [curve]),
      path("checkpoint", checkpoints.map(([time]) => `M${this.x(time)},${bottom}${saved}`)),
      path("fault", faults.map(({ time }) => `M${this.x(time)},10${marker}`)),
    );
  }

  drawLanes() {
    const height = this.laneHeight;
    const boxes = STATES.map(() => []);
    const tops = new Map(this.lanes.map(({ name }, i) => [name, i * height]));
    this.lanes.forEach(({ changes }, lane) => {
      changes.slice(0, -1).forEach(([time, state], i) => {
        const end = changes[i + 1][0];
        const leastWidth = STATES[state][0] === "healing" ? 1.5 : 0;
        if (end > time) boxes[state].push(this.box(time, end, lane * height + 3, height - 6, leastWidth));
      });
    });
    const faults = this.faults.filter(({ replica }) => tops.has(replica));
    const fill = name => path(name, boxes[STATES.findIndex(([state]) => state === name)]);
    const share = ({ training }, i) =>
      shape("text", { x: this.right + 6, y: (i + 0.5) * height + 4 }, percent(training, this.run.wall));

    $("#names").style.width = `${this.left - 10}px`;
    $("#lanes").setAttribute("width", this.width);
    $("#lanes").setAttribute("height", this.lanes.length * height);
    $("#lanes").replaceChildren(
      fill("training"),
      path("gaps", this.pauses(0, this.lanes.length * height)),
      ...["waiting", "down", "healing"].map(fill),
      path("fault", faults.map(({ time, replica }) => this.box(time, time, tops.get(replica) + 1, height - 2, 2))),
      ...this.lanes.map(share),
    );
  }

  // Moves the cursor, or the edge of the selection, and says what is under it.
  point(event) {
    const time = this.timeAt(event);
    const [left, right] = [time, this.dragFrom ?? time].map(t => this.x(t)).sort((a, b) => a - b);
    Object.assign($("#cursor").style, { left: `${left}px`, width: `${right - left}px` });

    const row = (event.clientY - $("#lanes").getBoundingClientRect().top) / this.laneHeight;
    const lane = $("#lanes-window").contains(event.target) ? this.lanes[Math.floor(row)] : undefined;
    const lines = [[`${elapsed(time, 1)}, step ${number(Math.floor(this.stepsAt(time)))}`], [date(this.run.begin + time)]];
    if (lane) {
      const [, state] = lane.changes.findLast(([t]) => t <= time) ?? [0, 0];
      lines.push([quoted(lane.name), `: ${STATES[state][1]}`]);
    }
    const isNear = fault => Math.abs(this.x(fault.time) - this.x(time)) < 5 && (!lane || fault.replica === lane.name);
    for (const fault of this.faults.filter(isNear).slice(0, 3)) {
      lines.push([...(fault.replica && !lane ? [quoted(fault.replica), " "] : []), ...describe(fault)]);
    }
    const tooltip = $("#tooltip");
    tooltip.replaceChildren(...lines.map(line => element("div", {}, ...line)));
    $("#cursor").hidden = tooltip.hidden = false;
    const x = this.x(time);
    tooltip.style.left = `${Math.max(0, x > this.width / 2 ? x - tooltip.offsetWidth - 12 : x + 12)}px`;
    tooltip.style.top = `${event.clientY - $("#timeline").getBoundingClientRect().top + 12}px`;
  }

  endDrag(event) {
    const [from, to] = [this.timeAt(event), this.dragFrom ?? this.timeAt(event)].sort((a, b) => a - b);
    this.dragFrom = undefined;
    if (this.x(to) - this.x(from) > 5 && to - from > 0.005) this.show(from, to);
    this.point(event);
  }
}
