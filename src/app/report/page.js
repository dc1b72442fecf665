// Draws the figures that report.cpp worked out. Text from the data only ever becomes a text node.
"use strict";

const devices = JSON.parse(document.getElementById("data").textContent);
const WIDTH = 620, HEIGHT = 250, LEFT = 46, RIGHT = 22, TOP = 10, BOTTOM = 34;
const BASELINES = { eager: "eager", compile: "torch.compile or jax.jit" };
let current = devices[0];

const byId = (id) => document.getElementById(id);
const times = (value) => (value == null ? "" : `${value.toFixed(2)}×`);
const short = (value) => String(Number(value.toPrecision(3)));

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2));
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("p", { class: "faint" }, text);
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

/** An axis from the power of `base` below all values to the one above. */
function logAxis(values, base, label) {
  const power = (value) => Math.log(value) / Math.log(base);
  const [least, most] = extent(values).map(power);
  const first = Math.floor(least + 1e-9), last = Math.max(first + 1, Math.ceil(most - 1e-9));
  const ticks = [];
  for (let at = first; at <= last; at += Math.ceil((last - first) / 8)) ticks.push(base ** at);
  return { share: (value) => (power(value) - first) / (last - first), ticks, label, least: base ** first, most: base ** last };
}

function chart(across, up, titles, draw) {
  const x = (value) => LEFT + across.share(value) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - up.share(value) * (HEIGHT - TOP - BOTTOM);
  return svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": titles },
    across.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: TOP, y2: HEIGHT - BOTTOM }),
      svg("text", { x: x(tick), y: HEIGHT - BOTTOM + 14, "text-anchor": "middle" }, across.label(tick))]),
    up.ticks.map((tick) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(tick), y2: y(tick) }),
      svg("text", { x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, up.label(tick))]),
    svg("text", { x: (LEFT + WIDTH) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, titles),
    draw(x, y));
}

const linked = (task, words, mark) => svg("a", { href: `#${task.attempt}` }, svg("title", {}, `${task.name}: ${words}`), mark);

function curves() {
  const all = Object.entries(current.curves);
  if (!all.length) return note("Nothing was timed.");
  const across = logAxis([0.5, 2, ...all.map(([, points]) => Math.min(16, points.at(-1)[0]))], 2, short);
  const up = { share: (value) => value, ticks: [0, 0.25, 0.5, 0.75, 1], label: (value) => `${100 * value}%` };
  return chart(across, up, "p", (x, y) => all.map(([baseline, points], position) => {
    const within = (p) => x(Math.min(across.most, Math.max(across.least, p)));
    const shown = points.filter(([p]) => p <= across.most);
    const steps = shown.map(([p, share]) => `H${within(p)}V${y(share)}`).join("");
    return [
      svg("path", { class: `curve ${baseline}`, d: `M${within(0)},${y(points[0][1])}${steps}H${x(across.most)}` }),
      svg("text", { class: baseline, x: WIDTH - RIGHT - 6, y: TOP + 16 + 15 * position, "text-anchor": "end" },
        `against ${BASELINES[baseline]}`)];
  }));
}

function speedups() {
  const tasks = current.tasks.filter((task) => task.speedups.eager).sort((a, b) => b.speedups.eager - a.speedups.eager);
  if (!tasks.length) return note("Nothing was timed.");
  const across = { share: (position) => position / tasks.length, ticks: [] };
  const up = logAxis([1, ...tasks.map((task) => task.speedups.eager)], 2, (value) => `${short(value)}×`);
  return chart(across, up, `${tasks.length} tasks that pass, the fastest first`, (x, y) => tasks.map((task, position) => {
    const speedup = task.speedups.eager, slot = x(1) - x(0), width = Math.min(40, 0.85 * slot);
    const kind = task.library_only ? "library" : speedup >= 1 ? "eager" : "bad";
    return linked(task, times(speedup) + (task.library_only ? ", library only" : ""), svg("rect", {
      class: `mark ${kind}`, x: x(position) + (slot - width) / 2, width,
      y: Math.min(y(1), y(speedup)), height: Math.max(1, Math.abs(y(1) - y(speedup))) }));
  }));
}

function roofline() {
  const tasks = current.tasks.filter((task) => task.flops_per_s);
  if (!tasks.length) return note("Nothing was timed.");
  const rate = current.roofs?.bytes_per_s, roofs = Object.entries(current.roofs?.flops_per_s ?? {});
  const across = logAxis([...tasks.map((task) => task.flops_per_byte), ...roofs.map(([, roof]) => roof / rate)], 10, short);
  const up = logAxis([...tasks.map((task) => task.flops_per_s), ...roofs.map(([, roof]) => roof)], 10, (value) => short(value / 1e12));
  const start = Math.max(across.least, up.least / rate);
  return chart(across, up, "FLOP for each byte; upwards, TFLOP/s", (x, y) => [
    ...roofs.map(([name, roof]) => [
      svg("path", { class: "roof", d: `M${x(start)},${y(start * rate)}L${x(roof / rate)},${y(roof)}H${x(across.most)}` }),
      svg("text", { x: x(across.most) - 3, y: y(roof) + 11, "text-anchor": "end" }, name)]),
    ...tasks.map((task) => linked(task, `${short(task.flops_per_s / 1e12)} TFLOP/s`,
      svg("circle", { class: "mark eager", cx: x(task.flops_per_byte), cy: y(task.flops_per_s), r: 3.5 })))]);
}

function failures() {
  const kinds = Object.entries(current.failures).sort((a, b) => b[1] - a[1]);
  if (!kinds.length) return [note("Every attempt passed.")];
  return kinds.map(([kind, count]) => {
    const button = html("button", {}, html("span", {}, kind),
      html("span", { class: "bar", style: `width: ${(100 * count) / kinds[0][1]}%` }), html("span", {}, String(count)));
    button.onclick = () => {
      byId("filter").value = kind;
      listAttempts();
      byId("filter").scrollIntoView({ block: "center" });
    };
    return button;
  });
}

/** A line for each of `series`, which gives a name and a step's value. `most` is the top of the axis. */
function overSteps(steps, series, most, label) {
  const [first, last] = extent(steps.map((it) => it.step)), span = Math.max(1, last - first);
  const ticks = [];
  for (let at = first; at <= last; at += Math.ceil(span / 8)) ticks.push(at);
  const across = { share: (step) => (step - first) / span, ticks, label: String };
  const up = { share: (value) => value / most, ticks: [0, 0.25, 0.5, 0.75, 1].map((share) => share * most), label };
  const colour = (position) => ["eager", "compile", "good", "bad", "other", "library"][position];
  const lines = chart(across, up, "step", (x, y) => series.flatMap(([name, valueOf], position) => {
    const known = steps.filter((it) => valueOf(it) != null);
    return [
      svg("polyline", { class: `curve ${colour(position)}`, points: known.map((it) => `${x(it.step)},${y(valueOf(it))}`).join(" ") }),
      known.map((it) => svg("circle", { class: `mark ${colour(position)}`, cx: x(it.step), cy: y(valueOf(it)), r: known.length > 100 ? 1 : 3 },
        svg("title", {}, `step ${it.step}, ${name}: ${label(valueOf(it))}`)))];
  }));
  return [lines, html("p", { class: "legend" }, series.map(([name], position) => html("span", { class: colour(position) }, name)))];
}

function showRun() {
  const { steps } = current.runs[byId("run").selectedIndex];
  const percent = (value) => `${short(100 * value)}%`;
  const ks = [...new Set(steps.flatMap((it) => Object.keys(it.pass_at)))].slice(0, 6);
  byId("passes").replaceChildren(...overSteps(steps, ks.map((k) => [`pass@${k}`, (it) => it.pass_at[k]]), 1, percent));

  const rewards = steps.map((it) => it.reward).filter((reward) => reward != null);
  const top = Math.ceil(extent([1, ...rewards])[1]);
  byId("rewards").replaceChildren(
    ...(rewards.length ? overSteps(steps, [["reward", (it) => it.reward]], top, short) : [note("No reward was recorded.")]));

  const totals = new Map();
  for (const [kind, count] of steps.flatMap((it) => Object.entries(it.failures))) totals.set(kind, (totals.get(kind) ?? 0) + count);
  const kinds = [...totals].sort((a, b) => b[1] - a[1]).slice(0, 6).map(([kind]) => [kind, (it) => (it.failures[kind] ?? 0) / it.attempts]);
  byId("trends").replaceChildren(...(kinds.length ? overSteps(steps, kinds, 1, percent) : [note("Every attempt passed.")]));
}

function figures() {
  const { tasks, statuses, against } = current.summary;
  const all = [["tasks that pass", `${statuses.pass ?? 0} of ${tasks}`], ["attempts", String(current.attempt_count)]];
  if (against.eager) {
    all.push(["geomean over eager", times(against.eager.geometric_mean)]);
    if (against.compile) all.push(["geomean over compiled", times(against.compile.geometric_mean)]);
    for (const p of [1, 2]) all.push([`more than ${p}× eager`, `${Math.round(100 * against.eager[`fast_${p}`])}%`]);
  }
  return all.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
}

const statusOf = (attempt) => html("span", { class: attempt.status === "pass" ? "good" : "bad" }, attempt.status);

function listAttempts() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = (a) => [a.task, a.author, a.status, a.kind].some((text) => text.toLowerCase().includes(wanted));
  const rows = current.attempts.filter(matches).reverse().map((attempt) => {
    const cells = [html("a", { href: `#${attempt.number}` }, String(attempt.number)), attempt.task, attempt.author,
      statusOf(attempt), times(attempt.speedup)];
    const row = html("tr", { "data-number": attempt.number }, cells.map((cell) => html("td", {}, cell)));
    row.onclick = () => (location.hash = attempt.number);
    return row;
  });
  byId("attempts").replaceChildren(...rows);
  byId("shown").textContent = `${rows.length} of ${current.attempt_count}`;
}

function listing(id, title, open, ...content) {
  return html("details", open ? { open: "" } : {}, html("summary", {}, title), html("pre", { id }, content));
}

function describe(attempt) {
  const parts = [html("h2", {}, attempt.task, html("small", {}, `attempt ${attempt.number}, by ${attempt.author}`)),
    html("p", {}, statusOf(attempt), `: ${attempt.message}`)];
  if (attempt.candidate_ms && attempt.reference_ms) {
    parts.push(note(`${short(attempt.candidate_ms)} ms; eager takes ${short(attempt.reference_ms)} ms`));
  }
  if (attempt.library_calls?.length) parts.push(note(`Left to the library: ${attempt.library_calls.join(", ")}`));
  for (const found of attempt.diagnosis ?? []) {
    parts.push(html("div", { class: "diagnosis" }, html("h3", {}, found.kind + (found.line ? `, line ${found.line}` : "")),
      html("p", {}, `${found.cause} ${found.fix}`), html("pre", {}, found.evidence)));
  }
  parts.push(...(attempt.notes ?? []).map(note));
  if (attempt.diff) {
    const lines = attempt.diff.split(/(?<=\n)/).slice(2).map((line) =>
      html("span", { class: { "+": "added", "-": "removed", "@": "faint" }[line[0]] ?? "" }, line));
    parts.push(listing("diff", ["Changes from ", html("a", { href: `#${attempt.parent}` }, `attempt ${attempt.parent}`)], true, ...lines));
  }
  if (attempt.log) parts.push(listing("log", "What it printed", false, attempt.log));
  parts.push(listing("code", "Candidate", true, attempt.code), listing("reference", "Task", false, attempt.reference));
  return parts;
}

function showAttempt() {
  const number = Number(location.hash.slice(1)) || current.attempts.at(-1)?.number;
  const attempt = devices.flatMap((device) => device.attempts).find((it) => it.number === number);
  byId("detail").replaceChildren(...(attempt ? describe(attempt) : [note("This attempt is not in the page: raise --attempts.")]));
  for (const row of byId("attempts").rows) row.classList.toggle("chosen", Number(row.dataset.number) === number);
}

function showDevice() {
  current = devices[byId("device").selectedIndex];
  byId("versions").textContent = ["torch", "triton", "driver"].filter((name) => current.environment[name])
    .map((name) => `${name} ${current.environment[name]}`).join(" · ");
  byId("figures").replaceChildren(...figures());
  byId("curves").replaceChildren(curves());
  byId("speedups").replaceChildren(speedups());
  byId("roofline").replaceChildren(roofline());
  byId("failures").replaceChildren(...failures());
  byId("run").replaceChildren(...current.runs.map((run) => html("option", {}, run.name)));
  byId("training").hidden = !current.runs.length;
  if (current.runs.length) showRun();
  listAttempts();
  showAttempt();
}

if (devices.length) {
  byId("device").append(...devices.map((device) => html("option", {}, device.device)));
  byId("device").onchange = showDevice;
  byId("run").onchange = showRun;
  byId("filter").oninput = listAttempts;
  window.onhashchange = () => {
    showAttempt();
    byId("detail").scrollIntoView({ block: "nearest" });
  };
  showDevice();
} else {
  byId("empty").hidden = false;
  byId("device").hidden = document.querySelector("main").hidden = true;
}
