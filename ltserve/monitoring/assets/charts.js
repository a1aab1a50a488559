// Text goes into the page only as text nodes.

const COLOURS = {
  weights: "#3d63dd", kv_in_use: "#12a594", kv_cached: "#6fd0c3", kv_free: "#b9e6df",
  recurrent_state: "#0b7285", adapters: "#8e4ec6", draft_model: "#9db1f2", images: "#86a20b",
  offloaded: "#c9a6ea", activations: "#f5a524", gradients: "#ec6f2d", optimizer: "#d6409f", communication: "#3bb3e0",
  slack: "#f3d9a4", runtime: "#7d8699", libraries: "#b4bac7", unaccounted: "#e5484d",
};

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const label = (purpose) => purpose.replace("kv", "KV").replaceAll("_", " ");
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 3 : value < 10 ? 1 : 0 });
const bytes = (size) => (size >= 2 ** 33 ? `${(size / 2 ** 30).toFixed(1)} GiB` : `${number(size / 2 ** 20)} MiB`);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Like `replaceChildren`, but it leaves what has not changed in place, so that selected text stays selected.
function update(parent, ...children) {
  const nodes = children.map((child) => (child instanceof Node ? child : new Text(child)));
  nodes.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (node instanceof Element) update(old, ...node.childNodes);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

const key = (text, colour) => html("span", {}, html("i", { style: `background:${colour}` }), text);
const row = (left, right) => html("div", { class: "row" }, html("p", {}, left), html("p", { class: "faint" }, right));
const totalOf = (processes, purpose) => sum(Object.values(processes).map((held) => held[purpose] ?? 0));

// `processes` maps a title to bytes by purpose. The legend adds up those of `counted`. `limits` are by title.
function drawBars(processes, counted = processes, limits = {}) {
  const most = Math.max(...Object.values(processes).map((held) => sum(Object.values(held))), ...Object.values(limits));
  const mark = (limit) => (limit ? html("div", { class: "limit", style: `left:${(100 * limit) / most}%`, title: "The limit" }) : "");
  const purposes = (held) => Object.keys(COLOURS).filter((purpose) => held(purpose) >= 2 ** 19);
  const part = (held) => (purpose) =>
    html("div", {
      style: `width:${(100 * held[purpose]) / most}%;background:${COLOURS[purpose]}`,
      title: `${label(purpose)}: ${bytes(held[purpose])}`,
    });
  update(
    $("bars"),
    ...Object.entries(processes).flatMap(([title, held]) => [
      row(title, bytes(sum(Object.values(held))) + (limits[title] ? ` of ${bytes(limits[title])}` : "")),
      html("div", { class: "bar" }, ...purposes((purpose) => held[purpose]).map(part(held)), mark(limits[title])),
    ]),
  );
  update(
    $("legend"),
    ...purposes((purpose) => totalOf(counted, purpose)).map((purpose) =>
      key(`${label(purpose)} ${bytes(totalOf(counted, purpose))}`, COLOURS[purpose]),
    ),
  );
}

// Each of `series` has a name, a colour and points [x, y]. Stacked ones share their x. A y of null is a gap.
function chart(width, series, { height = 150, stacked = false, unit = "", across = (x) => `${Math.round(x)} s` } = {}) {
  let below = [];
  const layers = series.map(({ points }) => {
    const floor = points.map((_, i) => (stacked && below[i]) || 0);
    below = points.map(([, y], i) => (y === null ? null : floor[i] + y));
    return points.map(([x], i) => ({ x, low: floor[i], high: below[i] }));
  });
  const all = layers.flat();
  const extreme = (pick, field, start) => all.reduce((best, point) => pick(best, point[field]), start);
  const [first, last] = all.length ? [extreme(Math.min, "x", Infinity), extreme(Math.max, "x", -Infinity)] : [0, 0];
  const highest = extreme(Math.max, "high", 0) || 1;
  const power = 10 ** Math.floor(Math.log10(highest));
  const top = [1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * power >= highest) * power;
  const left = unit ? 70 : 44;
  const atX = (x) => left + ((x - first) / (last - first || 1)) * (width - left - 2);
  const atY = (y) => 7 + (1 - y / top) * (height - 26);
  const path = (points, side) => points.map((point) => `${atX(point.x)},${atY(point[side])}`).join(" ");
  // A stretch of one point is drawn as a dot.
  const stroke = (point, i, points) =>
    point.high === null ? "" : `${(points[i - 1]?.high ?? null) === null ? `M${path([point], "high")}` : ""}L${path([point], "high")}`;
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img" },
    ...[0, top / 2, top].flatMap((y) => [
      svg("line", { x1: left, x2: width, y1: atY(y), y2: atY(y) }),
      text(left - 6, atY(y) + 4, "end", number(y) + unit),
    ]),
    text(left, height - 3, "start", across(first)),
    text(width, height - 3, "end", across(last)),
    ...layers.map((points, i) => {
      const { name, colour } = series[i];
      const line = { fill: "none", stroke: colour, "stroke-width": 2, "stroke-linejoin": "round", "stroke-linecap": "round" };
      return stacked
        ? svg("polygon", { points: `${path(points, "high")} ${path([...points].reverse(), "low")}`, fill: colour }, svg("title", {}, name))
        : svg("path", { d: points.map(stroke).join(""), ...line }, svg("title", {}, name));
    }),
  );
}

// Each of `moments` has a time, and `held` as in `drawBars`.
function drawTimeline(moments, origin, height) {
  const series = Object.entries(COLOURS).map(([purpose, colour]) => ({
    name: label(purpose),
    colour,
    points: moments.map(({ time, held }) => [time - origin, Math.max(0, totalOf(held, purpose)) / 2 ** 20]),
  }));
  $("timeline").replaceChildren(chart($("timeline").clientWidth, series, { stacked: true, unit: " MiB", height }));
}
