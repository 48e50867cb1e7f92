// Draws the charts that charts.py describes, and sorts the tables. Users' text only ever becomes text nodes.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const least = values => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = values => values.reduce((a, b) => Math.max(a, b), -Infinity);

function add(parent, tag, attributes = {}, text = "") {
  const node = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function written(value) {
  const rounded = +value.toPrecision(6), size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("+", "") : rounded.toLocaleString("en", {maximumSignificantDigits: 6});
}

function axis(values, log, from, to, count) {
  const warp = log ? Math.log10 : value => value;
  let low = warp(least(values)), high = warp(most(values));
  const margin = high - low > Math.abs(low) * 1e-4 ? (high - low) * 0.04 : Math.abs(low) * 0.05 || 1;
  low -= margin, high += margin;
  const multiples = size => Array.from({length: Math.floor(high / size) - Math.ceil(low / size) + 1}, (_, i) => (Math.ceil(low / size) + i) * size);
  const rough = (high - low) / count, unit = 10 ** Math.floor(Math.log10(rough));
  let ticks = multiples(unit * [1, 2, 5, 10].find(size => size * unit >= rough * 0.8));
  if (log && rough > 0.5) ticks = multiples(Math.ceil(rough)).map(power => 10 ** power);
  else if (log) {
    const digits = rough > 0.3 ? [1, 3] : rough > 0.12 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
    ticks = [Math.floor(low), ...multiples(1)].flatMap(power => digits.map(digit => digit * 10 ** power));
    ticks = ticks.filter(tick => warp(tick) >= low && warp(tick) <= high);
    if (ticks.length < 2) ticks = [least(values), most(values)];
  }
  return {ticks, at: value => from + (to - from) * Math.min(Math.max((warp(value) - low) / (high - low), 0), 1)};
}

function withoutOutliers(scores, mode) {  // one wild trial would flatten all the others
  const sign = mode === "min" ? 1 : -1, log = least(scores) > 0 && mode === "min";
  const cost = score => log ? Math.log(score) : sign * score, costs = scores.map(cost).sort((a, b) => a - b);
  const upper = costs[Math.floor(costs.length * 0.75)], limit = upper + 4 * (upper - costs[0]);
  return upper > costs[0] ? scores.filter(score => cost(score) <= limit) : scores;
}

function light(trial) {
  for (const node of all(".lit")) node.classList.remove("lit");
  if (trial) for (const node of all(`[data-trial="${CSS.escape(trial)}"]`)) node.classList.add("lit");
}

function draw(figure, chart) {
  figure.replaceChildren();
  const caption = add(figure, "figcaption"), svg = add(figure, "svg", {role: "img", "aria-label": chart.title});
  add(caption, "b", {}, chart.title);
  const {width, height} = svg.getBoundingClientRect(), top = 20, bottom = height - 36, points = [];
  let ys = chart.series.flatMap(series => series.y).filter(y => y !== null);
  if (chart.mode) ys = withoutOutliers(ys, chart.mode);
  const low = least(ys), high = most(ys), log = !chart.span && chart.mode !== "max" && low > 0 && high > 3 * low;
  const y = axis([...ys, ...chart.span ?? []], log, bottom, top, (bottom - top) / 34);
  const left = 12 + 6.6 * most(y.ticks.map(tick => written(tick).length));
  const x = axis([...chart.series.flatMap(series => series.x), ...chart.spanx ?? []], chart.logx, left, width - 8, width / 85);
  const said = [chart.note, log && "log y"].filter(Boolean).join(" · "), note = add(caption, "small", {}, said);
  const label = value => chart.labels?.[value] ?? written(value), text = (...where) => add(svg, "text", ...where);
  for (const tick of y.ticks) {
    add(svg, "line", {x1: left, x2: width, y1: y.at(tick), y2: y.at(tick)});
    text({x: left - 7, y: y.at(tick) + 4, "text-anchor": "end", class: "y"}, written(tick));
  }
  const listed = chart.labels && [...chart.labels.keys()].filter(i => i % Math.ceil(chart.labels.length * 44 / width) === 0);
  for (const tick of listed ?? x.ticks) {
    const room = listed ? Math.floor((width - left) / listed.length / 6) : 99, name = label(tick);
    text({x: x.at(tick), y: bottom + 16, "text-anchor": "middle", class: "x"}, name.length > room ? name.slice(0, room - 1) + "…" : name);
  }
  if (chart.x !== chart.title) text({x: (left + width) / 2, y: height - 4, "text-anchor": "middle"}, chart.x);
  for (const [step, name] of chart.rules ?? []) {
    add(svg, "line", {x1: x.at(step), x2: x.at(step), y1: top - 10, y2: bottom, class: "rule"});
    const late = x.at(step) > width - 80;
    text({x: x.at(step) + (late ? -4 : 4), y: top - 2, "text-anchor": late ? "end" : "start"}, name);
  }
  const legend = new Map(), dense = svg.classList.toggle("dense", chart.series.length > 100);
  for (const series of chart.series.filter(each => each.x.length)) {
    const group = add(svg, "g", {class: series.style, "data-trial": series.trial ?? ""}), has = name => group.classList.contains(name);
    const own = series.x.map((value, i) => {
      const score = series.y[i], beyond = score === null || score < low || score > high;
      return {series, value, score, beyond, x: x.at(value), y: beyond ? (chart.mode === "max" ? bottom : top) : y.at(score)};
    });
    const d = own.map((p, i) => !i ? `M${p.x},${p.y}` : has("stairs") ? `H${p.x}V${p.y}` : `L${p.x},${p.y}`).join("");
    if (has("line")) add(group, "path", {d});
    for (const p of has("dots") && own.length < 50 ? own : has("end") || own.length === 1 ? own.slice(-1) : []) {
      add(group, "circle", {cx: p.x, cy: p.y, r: has("best") ? 5.5 : dense ? 2.2 : 4, class: p.beyond ? "beyond" : ""});
      if (p.beyond) legend.set("off the scale", "beyond");
    }
    legend.set(series.name, series.style);
    points.push(...own);
  }
  const key = add(figure, "p", {class: "legend"}), cursor = add(svg, "circle", {class: "cursor"});
  if (legend.size > 1) for (const [name, style] of chart.mode ? [...legend].sort() : legend) add(key, "span", {class: style}, name);
  svg.onpointermove = event => {
    const box = svg.getBoundingClientRect(), far = p => Math.hypot(p.x + box.x - event.clientX, p.y + box.y - event.clientY);
    const p = points.reduce((a, b) => far(a) < far(b) ? a : b), who = p.series.trial ? `trial ${p.series.trial}` : p.series.name;
    note.textContent = `${who}: ${p.score === null ? p.series.name : written(p.score)} at ${label(p.value)}`;
    Object.entries({cx: p.x, cy: p.y, r: 7}).forEach(pair => cursor.setAttribute(...pair));
    light(p.series.trial);
  };
  svg.onpointerleave = () => { note.textContent = said; cursor.removeAttribute("r"); light(); };
}

const charts = all("figure").map(figure => [figure, JSON.parse(figure.textContent)]);
(window.onresize = () => charts.forEach(each => draw(...each)))();

for (const row of all("#trials tbody tr")) {
  row.dataset.trial = row.cells[0].textContent;
  row.onpointerenter = () => light(row.dataset.trial);
  row.onpointerleave = () => light();
}
const collator = new Intl.Collator("en", {numeric: true});
for (const head of all("th")) head.onclick = () => {
  const table = head.closest("table"), sign = head.ariaSort === "ascending" ? -1 : 1;
  for (const other of all("th", table)) other.ariaSort = other !== head ? null : sign > 0 ? "ascending" : "descending";
  const cells = all("tbody tr", table).map(row => row.cells[head.cellIndex]);
  const rank = cell => "number" in cell.dataset ? 0 : cell.textContent ? 1 : 2;  // blanks stay last either way
  cells.sort((a, b) => rank(a) - rank(b) || sign * (rank(a) ? collator.compare(a.textContent, b.textContent) : a.dataset.number - b.dataset.number));
  for (const cell of cells) table.tBodies[0].append(cell.parentNode);
};
