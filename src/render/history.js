// The chart of a training run. It follows page.js, in the same script.
function showHistory() {
  const colours = ["#d1495b", "#2e86de", "#e08e0b", "#1b9e77", "#9467bd", "#17a2b8", "#a6761d", "#e377c2"];
  const chart = $("history");
  const margin = { left: 72, right: 16, top: 12, bottom: 28 };
  // The modules come tightest first.
  const urgency = (module) => {
    const blamed = data.findings.findIndex((finding) => finding.scope === module.scope);
    return blamed >= 0 && module.scope ? blamed - data.findings.length : module.trend ? module.trend[2] : Number.MAX_VALUE;
  };
  const modules = [...data.history].sort((a, b) => urgency(a) - urgency(b));

  function shape(tag, attributes, text) {
    const node = document.createElementNS(chart.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    if (text !== undefined) node.textContent = text;
    chart.append(node);
  }

  function caption({ scope, steps, bits, trend }) {
    const overflow = bits.indexOf(null);
    const begins = data.findings.some((finding) => finding.scope === scope);
    const state = overflow >= 0 ? `${begins ? "overflow" : "passes on an Inf"} in step ${steps[overflow]}` : `${bits.at(-1).toFixed(1)} bits at step ${steps.at(-1)}`;
    return `${scope || "(model)"}: ${state}` + (trend && overflow < 0 ? `, and would overflow at about step ${trend[2]}` : "");
  }

  /** Round numbers from `low` to `high`, about `count` of them. */
  function ticks(low, high, count) {
    const rough = Math.max((high - low) / count, 1);
    const gap = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((one) => one >= rough);
    const first = Math.ceil(low / gap);
    return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
  }

  function draw() {
    const matching = modules.filter((module) => module.scope.toLowerCase().includes($("module").value.toLowerCase()));
    // One in fp32 would flatten those in fp16.
    const least = ({ bits }) => Math.min(...bits);
    const room = (module) => Math.max(...module.bits.filter((bits) => module.trend?.[1] > 32 || bits < least(module) + 32));
    const shown = matching.filter((module) => module.trend || least(module) < least(matching[0]) + 32).slice(0, colours.length);
    chart.replaceChildren();
    $("legend").replaceChildren();
    if (shown.length === 0) return shape("text", { x: margin.left, y: 40 }, "No module matches.");

    const first = Math.min(...shown.map((module) => module.steps[0]));
    const last = Math.max(first + 1, ...shown.map((module) => Math.max(module.steps.at(-1), module.trend?.[2] ?? 0)));
    const most = Math.max(1, ...shown.map(room)) * 1.05;
    const [left, right, floor] = [margin.left, chart.clientWidth - margin.right, chart.clientHeight - margin.bottom];
    const xOf = (step) => left + ((step - first) / (last - first)) * (right - left);
    // As in the chart of ops, the limit is at the top, and values climb towards it.
    const yOf = (bits) => margin.top + (Math.min(Math.max(bits, 0), most) / most) * (floor - margin.top);
    for (const bits of ticks(0, most, 6)) {
      shape("line", { x1: left, x2: right, y1: yOf(bits), y2: yOf(bits), stroke: bits ? "var(--line)" : "var(--bad)" });
      shape("text", { x: left - 8, y: yOf(bits), "text-anchor": "end" }, bits ? `${bits} bits` : "limit");
    }
    for (const step of ticks(first, last, (right - left) / 110))
      shape("text", { x: xOf(step), y: floor + 16, "text-anchor": xOf(step) > right - 40 ? "end" : "middle" }, `step ${step}`);

    shown.forEach((module, i) => {
      const { steps, bits, trend } = module;
      const stroke = colours[i];
      const points = steps.map((step, j) => `${xOf(step)},${yOf(bits[j] ?? 0)}`);
      const line = { fill: "none", stroke, "stroke-width": points.length > 1 ? 1.8 : 6, "stroke-linecap": "round" };
      shape("polyline", { ...line, points: [points[0], ...points].join(" ") });
      const overflow = bits.indexOf(null);
      if (overflow >= 0) {
        shape("path", { d: `M${xOf(steps[overflow])},${yOf(0) - 7}l6,12h-12z`, fill: stroke });
      } else if (trend) {
        shape("line", { x1: xOf(trend[0]), y1: yOf(trend[1]), x2: xOf(trend[2]), y2: yOf(0), stroke, "stroke-dasharray": "5 4" });
      }
      const [item, key] = [element("li"), element("span", "", "\u25a0 ")];
      key.style.color = stroke;
      item.append(key, caption(module));
      $("legend").append(item);
    });
    if (matching.length > shown.length) $("legend").append(element("li", "faint", `and ${matching.length - shown.length} more`));
  }

  $("training").hidden = modules.length === 0;
  if (modules.length === 0) return;
  $("module").oninput = draw;
  window.addEventListener("resize", draw);
  draw();
}

showHistory();
