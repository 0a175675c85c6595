"use strict";
// Text from the report reaches the page only through textContent and fillText.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

function element(tag, className, text) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  if (text !== undefined) node.textContent = text;
  return node;
}

function number(x) {
  if (x === null) return "-";
  const size = Math.abs(x);
  return size !== 0 && (size >= 1e6 || size < 1e-3) ? x.toExponential(2).replace("+", "") : String(x);
}

const faulty = new Set(data.findings.flatMap((finding) => [finding.index, ...finding.trail]));
const rows = data.rows.map(([index, op, scope, dtype, type, min, max, numel, zeros, nan, plus, minus]) => {
  const name = data.strings[dtype];
  const limit = data.limits[data.target] || data.limits[name] || Infinity;
  // A mask is no magnitude that the model computed. A report does not say which values are masks.
  const masked = !faulty.has(index) && (min <= -0.99 * (data.limits[name] || Infinity) || minus > 0 || (data.target && min <= -1e9));
  const peak = max === null ? 0 : Math.max(max, masked ? 0 : -min, 0);
  return {
    index, op: data.strings[op], scope: data.strings[scope], dtype: name, type: data.strings[type],
    min, max, zeros, nan, inf: plus + minus, plus, peak, allZero: zeros === numel,
    headroom: plus > 0 || (minus > 0 && !masked) ? -Infinity : Math.log2(limit / peak),
  };
});
const origins = new Map(data.findings.map((finding) => [finding.index, finding]).reverse());
// An origin stands at the value that it should have had, in its first output.
rows.forEach((row, i) => (row.trueMax = (rows[i - 1]?.index !== row.index && origins.get(row.index)?.true_max) || 0));
/** Bits above the limit of the row's own format, or of the one that is chosen. */
const level = (row, value) => Math.log2(value) - Math.log2(data.limits[$("format").value || row.dtype] || Infinity);
const consequences = new Set(data.findings.flatMap((finding) => finding.trail));
const isSuspect = (row) => row.nan > 0 || row.inf > 0 || row.allZero;
const bits = (x) => (x === -Infinity ? "overflow" : x === Infinity ? "-" : x.toFixed(1));

function showVerdict() {
  const { headline, facts, rest } = data;
  const first = data.findings[0];
  $("verdict").textContent = (data.ok ? "\u2713 " : "\u2717 ") + headline;
  $("verdict").className = data.ok ? "good" : first ? "bad" : "warn";
  document.title = headline;
  if (first) $("remedy").append(element("strong", "", "Fix: "), first.remedy);
  $("facts").textContent = facts;
  $("facts").hidden = facts === "";
  $("rest").textContent = rest;
  $("more").hidden = rest === "";
}

function showChart() {
  const canvas = $("chart");
  const margin = { left: 72, right: 16, top: 46, bottom: 62 };
  let [from, to] = [0, rows.length];
  let dragStart = null;

  const names = Object.keys(data.limits).sort((a, b) => data.limits[a] - data.limits[b]);
  $("format").append(Object.assign(element("option", "", "each op's own format"), { value: "" }));
  for (const name of names) $("format").append(element("option", "", name));
  $("format").value = data.target;

  const width = () => canvas.clientWidth - margin.left - margin.right;
  const xOf = (i) => margin.left + ((i - from + 0.5) / (to - from)) * width();
  const rowAt = (event) =>
    Math.min(to - 1, Math.max(from, from + Math.floor(((event.offsetX - margin.left) / width()) * (to - from))));

  function draw() {
    const ratio = window.devicePixelRatio || 1;
    const height = canvas.clientHeight;
    canvas.width = canvas.clientWidth * ratio;
    canvas.height = height * ratio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(document.documentElement);
    const ink = (name) => (pen.fillStyle = pen.strokeStyle = style.getPropertyValue("--" + name));
    const label = (text, x, y, align) => ((pen.textAlign = align), pen.fillText(text, x, y));
    const path = (points, close) => {
      pen.beginPath();
      for (const [x, y] of points) pen.lineTo(x, y);
      if (close) pen.closePath();
    };
    pen.scale(ratio, ratio);
    pen.font = "12px system-ui, sans-serif";
    pen.textBaseline = "middle";
    ink("faint");
    if (rows.length === 0) return label("This report keeps no ops.", canvas.clientWidth / 2, height / 2, "center");

    const format = $("format").value;
    const levels = rows.slice(from, to).flatMap((row) => [level(row, row.peak), level(row, row.trueMax)]).filter(isFinite);
    // In bits from the limit. Ops that are far below it, as most in fp32 are, share a lane of their own.
    const nearest = levels.reduce((a, b) => Math.max(a, b), -Infinity);
    const inRange = levels.filter((bits) => bits > Math.min(nearest, 0) - 48);
    const low = inRange.reduce((a, b) => Math.min(a, b), -16) - 1;
    const high = Math.max(nearest, 0) + 1.5;
    const [left, right, floor] = [margin.left, margin.left + width(), height - margin.bottom];
    const [yInf, yFar, yZero] = [margin.top - 12, floor + 14, floor + 30];
    const yOf = (bits) => (bits < low ? yFar : floor - ((bits - low) / (high - low)) * (floor - margin.top));
    const rule = (y, dashes) => (pen.setLineDash(dashes), path([[left, y], [right, y]]), pen.stroke(), pen.setLineDash([]));

    const step = 2 ** Math.ceil(Math.log2((high - low) / 10));
    for (let bits = Math.ceil(low / step) * step; bits <= high; bits += step) {
      ink("line"), rule(yOf(bits), []);
      ink("faint"), label(bits === 0 ? "limit" : `${bits > 0 ? "+" : "\u2212"}${Math.abs(bits)} bits`, left - 8, yOf(bits), "right");
    }
    if (inRange.length < levels.length) label("far below", left - 8, yFar, "right");
    label("Inf, NaN", left - 8, yInf, "right");
    label("zero", left - 8, yZero, "right");
    for (let tick = 0; tick <= 6; tick++) {
      const i = Math.round(from + ((to - 1 - from) * tick) / 6);
      label("op " + rows[i].index, xOf(i), height - 10, tick === 6 ? "right" : tick === 0 ? "left" : "center");
    }
    ink("bad"), rule(yOf(0), [7, 4]);
    const limitOf = (name) => `${name} ${number(Number(data.limits[name].toPrecision(5)))}`;
    label("limit: " + (format ? [format] : names).map(limitOf).join(", "), right - 4, yOf(0) + 10, "right");

    // Marks that would fall on the same pixel are drawn once, which keeps long runs quick.
    const drawn = new Set();
    const once = (kind, x, y) => {
      const key = (Math.round(x) * 1024 + Math.round(y)) * 8 + kind;
      return !drawn.has(key) && drawn.add(key);
    };
    const radius = to - from > 3000 ? 1 : 2.2;
    const yOfRow = (row) =>
      row.trueMax ? yOf(level(row, row.trueMax))
      : row.plus > 0 || row.nan > 0 ? yInf
      : row.peak > 0 ? yOf(level(row, row.peak))
      : row.inf > 0 ? yInf : yZero;
    if (to - from <= 1500) {
      ink("value"), (pen.globalAlpha = 0.22);
      path(rows.slice(from, to).map((row, i) => [xOf(from + i), yOfRow(row)]));
      pen.stroke(), (pen.globalAlpha = 1);
    }
    for (let i = from; i < to; i++) {
      const row = rows[i];
      const x = xOf(i);
      const y = yOf(level(row, row.trueMax || row.peak));
      if ((row.trueMax || row.peak) > 0 && once(0, x, y)) {
        ink("value"), pen.beginPath(), pen.arc(x, y, radius, 0, 7), pen.fill();
      }
      if (row.nan > 0) {
        if (!once(1, x / 3, 0)) continue;
        ink("bad"), path([[x - 4, yInf - 4], [x + 4, yInf + 4]]), pen.stroke();
        path([[x + 4, yInf - 4], [x - 4, yInf + 4]]), pen.stroke();
      } else if (row.inf > 0 && once(2, x, 0)) {
        ink(row.plus > 0 ? "bad" : "faint"), path([[x - 4, yInf + 4], [x + 4, yInf + 4], [x, yInf - 4]]), pen.fill();
      } else if (row.allZero && once(3, x, 0)) {
        ink("warn"), path([[x - 4, yZero - 4], [x + 4, yZero - 4], [x, yZero + 4]]), pen.fill();
      }
    }
    ink("ink");
    for (let i = from; i < to; i++) {
      const [x, y, finding] = [xOf(i), yOfRow(rows[i]), origins.get(rows[i].index)];
      if (finding) {
        path([[x - 9, y], [x, y - 9], [x + 9, y], [x, y + 9]], true), pen.stroke();
        if (finding !== data.findings[0]) continue;
        pen.setLineDash([3, 3]), path([[x, 16], [x, yZero]]), pen.stroke(), pen.setLineDash([]);
        pen.font = "bold 12px system-ui, sans-serif";
        const over = 2 ** level(rows[i], rows[i].trueMax);
        const size = over > 1 ? `: ${number(finding.true_max)}, ${number(Number(over.toPrecision(3)))}x the limit` : "";
        label(`origin: ${finding.kind} in ${finding.op} (op ${finding.index})${size}`, x, 9, x > (left + right) / 2 ? "right" : "left");
      } else if (consequences.has(rows[i].index)) {
        pen.beginPath(), pen.arc(x, y, 6, 0, 7), pen.stroke();
      }
    }
  }

  canvas.onpointermove = (event) => {
    const row = rows[rowAt(event)];
    if (row) $("probe").textContent = `op ${row.index}  ${row.op}  ${row.type}  ${number(row.min)} .. ${number(row.max)}  ${row.scope}`;
  };
  canvas.onpointerdown = (event) => (dragStart = rowAt(event));
  canvas.onpointerup = (event) => {
    const end = rowAt(event);
    if (dragStart !== null && Math.abs(end - dragStart) > 2) [from, to] = [Math.min(dragStart, end), Math.max(dragStart, end) + 1];
    dragStart = null;
    draw();
  };
  canvas.ondblclick = () => (([from, to] = [0, rows.length]), draw());
  $("format").onchange = window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  draw();
}

function showTree() {
  const children = new Map();
  for (const module of data.modules) {
    module.headroom = { inf: Infinity, "-inf": -Infinity }[module.headroom] ?? module.headroom;
    if (module.scope === "") continue;
    const parent = module.scope.slice(0, Math.max(module.scope.lastIndexOf("."), 0));
    if (!children.has(parent)) children.set(parent, []);
    children.get(parent).push(module);
  }
  const inOrder = new Intl.Collator("en", { numeric: true }).compare;
  // Branches are filled when opened; the path to the first finding, or the tightest, starts open.
  const blamed = data.findings[0];
  function node(module, open) {
    const below = children.get(module.scope);
    const line = element(below ? "summary" : "div", below ? "" : "leaf");
    const tight = module.headroom < 1;
    const meter = Object.assign(element("meter"), { min: 0, max: 16, low: 1, high: 4, optimum: 16 });
    meter.value = Math.max(0, Math.min(16, module.headroom));
    line.append(
      element("span", "name", module.scope.slice(module.scope.lastIndexOf(".") + 1) || "(model)"),
      element("span", tight ? "bits bad" : "bits", (tight ? "! " : "") + bits(module.headroom) + (isFinite(module.headroom) ? " bits" : "")),
      meter);
    if (!below) return line;
    const branch = element("details");
    const list = element("div", "below");
    const leads = (child) => (blamed ? (blamed.scope + ".").startsWith(child.scope + ".") : child === below[0]);
    const fill = () => {
      if (list.firstChild) return;
      for (const child of [...below].sort((a, b) => inOrder(a.scope, b.scope))) list.append(node(child, open && leads(child)));
    };
    branch.append(line, list);
    branch.ontoggle = fill;
    if (open) (branch.open = true), fill();
    return branch;
  }
  const root = data.modules.find((module) => module.scope === "");
  $("tree").append(root ? node(root, true) : element("span", "faint", "No op was observed."));
}

function showTable() {
  const rowHeight = 22;
  const mark = (row) => (origins.has(row.index) ? "\u25c7 " : consequences.has(row.index) ? "\u25cb " : "");
  const columns = [
    ["op", "index"], ["name", "op", (row) => mark(row) + row.op], ["module", "scope"], ["output", "type"],
    ["min", "min", (row) => number(row.min)], ["max", "max", (row) => number(row.max)],
    ["bits", "headroom", (row) => bits(row.headroom)], ["zeros", "zeros"], ["NaN", "nan"], ["Inf", "inf"],
  ];
  let [key, direction, shown] = ["index", 1, rows];

  // Only the rows in view are in the document.
  function paint() {
    const first = Math.max(0, Math.floor($("table").scrollTop / rowHeight) - 5);
    $("body").replaceChildren(...shown.slice(first, first + 40).map((row, i) => {
      const line = element("div", mark(row) ? "row bad" : "row");
      line.setAttribute("role", "row");
      line.style.top = (first + i) * rowHeight + "px";
      for (const [, field, format] of columns) {
        const cell = element("span", "", format ? format(row) : row[field]);
        cell.title = cell.textContent;
        cell.setAttribute("role", "cell");
        line.append(cell);
      }
      return line;
    }));
  }
  function update() {
    const text = $("filter").value.toLowerCase();
    const matching = new Set(data.strings.filter((name) => name.toLowerCase().includes(text)));
    shown = rows.filter((row) => (matching.has(row.op) || matching.has(row.scope)) && (!$("suspect").checked || isSuspect(row)));
    shown.sort((a, b) => direction * ((a[key] > b[key]) - (a[key] < b[key])));
    $("count").textContent = `${shown.length} of ${rows.length} outputs` + (data.dropped ? `; ${data.dropped} other ops are not kept` : "");
    $("body").style.height = shown.length * rowHeight + "px";
    $("table").scrollTop = 0;
    columns.forEach(([title, field], i) => {
      $("head").children[i].textContent = title + (field === key ? (direction > 0 ? " \u2191" : " \u2193") : "");
    });
    paint();
  }
  for (const [, field] of columns) {
    const button = element("button");
    button.onclick = () => (([key, direction] = [field, field === key ? -direction : 1]), update());
    $("head").append(button);
  }
  $("filter").oninput = $("suspect").onchange = update;
  $("table").onscroll = paint;
  update();
}

showVerdict();
showChart();
showTree();
showTable();
