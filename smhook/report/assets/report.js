"use strict";
const { runs, columns } = JSON.parse(document.getElementById("data").textContent);
const MISSING = Math.fround(-3.4028234663852886e38);
const COLORS = ["#1f5fbf", "#e07b00", "#1d7a46", "#8a4fbf", "#0e8f9c", "#8c6d31", "#d1589c", "#5d6979"];
const TONES = { error: "#c62f2f", warning: "#b26a00", info: "#1f5fbf" };
const MOST_ROWS = 500;
const byId = (id) => document.getElementById(id);

// Plotly reads a little HTML in its labels, and names from a run must stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;").replace(/%/g, "&#37;");
const ofRun = (run, text) => plain(runs.length > 1 ? `${run.name}: ${text}` : text);
const isBad = (value) => !Number.isFinite(value);
const drawable = (value) => (isBad(value) || value === MISSING ? null : value);

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return Array.from(new Float32Array(bytes.buffer));
}

function rowsOf(values, width) {
  return Array.from({ length: values.length / width }, (_, row) => values.slice(row * width, (row + 1) * width));
}

function draw(element, title, traces, layout) {
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true, exponentformat: "e" };
  const whole = {
    height: 300,
    margin: { l: 50, r: 16, t: 52, b: 52 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2430" },
    title: { text: title, x: 0.02, y: 1, yanchor: "top", pad: { t: 12 }, font: { size: 14 } },
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" },
    ...layout,
    xaxis: { ...axis, ...layout.xaxis, title: { standoff: 6, font: { size: 12 }, ...layout.xaxis?.title } },
    yaxis: { ...axis, ...layout.yaxis },
  };
  element.style.height = `${whole.height}px`;
  Plotly.newPlot(element, traces, whole, { responsive: true, displaylogo: false });
}

// A dashed line at each finding's step, where `stepOf` gives one.
function marks(chosenRuns, stepOf) {
  const shapes = [], annotations = [];
  for (const finding of chosenRuns.flatMap((run) => run.findings)) {
    const x = stepOf(finding), color = TONES[finding.severity];
    if (x === null || finding.plot === "time") continue;
    shapes.push({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color, width: 1.5, dash: "dash" } });
    annotations.push({
      x, y: 1, yref: "paper", yshift: -16 * annotations.length, yanchor: "bottom", showarrow: false,
      text: plain(finding.rule), font: { color, size: 11 }, bgcolor: "#ffffffcc",
    });
  }
  return { shapes, annotations };
}

function line(name, steps, values, color, extra = {}) {
  const saved = steps.map((_, index) => index).filter((index) => values[index] !== MISSING);
  const bad = saved.filter((index) => isBad(values[index]));
  const traces = [{
    name, x: saved.map((index) => steps[index]), y: saved.map((index) => drawable(values[index])),
    mode: saved.length - bad.length < 30 ? "lines+markers" : "lines", line: { color, width: 1.5 }, marker: { size: 4 }, ...extra,
  }];
  if (bad.length) {
    traces.push({
      name: "NaN or infinite", legendrank: 2000, x: bad.map((index) => steps[index]), y: bad.map(() => 0.97), yaxis: "y2", mode: "markers",
      marker: { color: TONES.error, symbol: "x", size: 7 }, hovertemplate: "NaN or infinite at %{x}<extra></extra>",
    });
  }
  return traces;
}

function drawLines(element, title, traces, layout) {
  traces.filter((trace) => trace.yaxis).slice(1).forEach((trace) => (trace.showlegend = false));
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  const levels = new Set(traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y).filter((y) => y !== null));
  const [level] = levels;
  // Plotly would draw a small constant, such as a learning rate, on an axis from -1 to 1.
  const isFlat = levels.size === 1 && level > 0 && layout.yaxis?.type !== "log";
  const yaxis = { ...layout.yaxis, ...(isFlat ? { range: [0, 2 * level] } : {}) };
  draw(element, title, traces, { yaxis2, showlegend: traces.length > 1, ...layout, yaxis });
}

// Several modes share the global axis, so that evaluation lies where it happened.
function drawCurves(element, title, names) {
  const traces = [];
  let count = 0;
  for (const run of runs) {
    const chosen = run.curves.filter((each) => names.includes(each.name));
    // A loss module's output often is the step's loss, and one line is enough for both.
    const curves = chosen.filter((curve) => curve.name === "loss" || !chosen.some((other) => other.name === "loss" && other.values === curve.values));
    for (const curve of curves) {
      const differ = (key) => curves.some((other) => other[key] !== curve[key]);
      const showsName = differ("name") || curve.mode === "GLOBAL";
      const showsMode = curve.mode !== "GLOBAL" && (differ("mode") || !showsName);
      const parts = [showsName ? curve.name : "", showsMode ? curve.mode : ""];
      const hover = { customdata: curve.steps, hovertemplate: `%{y:.4g} at ${curve.mode} step %{customdata}` };
      const name = ofRun(run, parts.join(" ").trim());
      traces.push(...line(name, curve.global_steps, unpack(curve.values), COLORS[count++ % COLORS.length], hover));
    }
  }
  const yaxis = { type: byId("log-scale").checked ? "log" : "linear" };
  const layout = { xaxis: { title: { text: "global step" } }, yaxis, ...marks(runs, (finding) => finding.global_step) };
  drawLines(element, plain(title), traces, layout);
}

function drawCharts() {
  const charts = new Map();
  for (const chart of runs.flatMap((run) => run.charts)) {
    charts.set(chart.title, [...new Set([...(charts.get(chart.title) ?? []), ...chart.names])]);
  }
  // The rest are in the tensor table.
  const shown = [...charts].slice(0, 12);
  const elements = shown.map(() => Object.assign(document.createElement("div"), { className: "card plot" }));
  byId("charts").replaceChildren(...elements);
  shown.forEach(([title, names], index) => drawCurves(elements[index], title, names));
}

function drawMap(element, run, group, map) {
  const values = rowsOf(unpack(map.values), group.steps.length);
  const isShare = map.key === "dead";
  const positive = values.flat().filter((value) => drawable(value) > 0);
  const floor = positive.length ? positive.reduce((low, value) => Math.min(low, value)) / 10 : 1e-12;
  const shade = (value) => (value === null || isShare ? value : Math.log10(Math.max(value, floor)));
  const z = values.map((cells) => cells.map(drawable).map(shade));
  const [low, high] = z.flat().reduce(([a, b], y) => (y === null ? [a, b] : [Math.min(a, y), Math.max(b, y)]), [Infinity, -Infinity]);
  const layers = map.rows.map((row) => row.layer);
  const labels = map.rows.map((row) => (row.layer && layers.indexOf(row.layer) === layers.lastIndexOf(row.layer) ? row.layer : row.name));
  const short = labels.map((label) => plain(label.length > 32 ? `…${label.slice(-31)}` : label));
  const rows = labels.map((_, row) => row), every = Math.ceil(rows.length / 32);
  const bad = values.flatMap((cells, row) => cells.flatMap((value, column) => (isBad(value) ? [[column, row]] : [])));
  // Columns are saved steps, not time: the first ten steps would otherwise be slivers.
  const columnOf = (step) => {
    const column = Math.max(0, group.steps.findLastIndex((first) => first <= step));
    return step > group.last_steps[column] ? column + 0.5 : column;
  };
  const ticks = group.steps.map((_, column) => column).filter((column) => column % Math.ceil(group.steps.length / 8) === 0);
  const span = (column) => (group.steps[column] === group.last_steps[column] ? group.steps[column] : `${group.steps[column]} to ${group.last_steps[column]}`);
  const traces = [{
    type: "heatmap", z, hoverongaps: false, hoverinfo: "text",
    text: values.map((cells, row) => cells.map((value, column) => `${short[row]}<br>step ${span(column)}: ${value.toPrecision(3)}`)),
    colorscale: isShare ? [[0, "#eef2f7"], [1, "#5b1a8c"]] : "Viridis",
    colorbar: { thickness: 12, outlinewidth: 0, ...(isShare ? { tickformat: ".0%" } : { title: { text: "log10" } }) },
    // At least a decade, so that noise does not look like a trend.
    ...(isShare ? { zmin: 0, zmax: 1 } : { zmin: Math.min(low, high - 1), zmax: high }),
  }, {
    x: bad.map((cell) => cell[0]), y: bad.map((cell) => cell[1]), mode: "markers", hoverinfo: "skip",
    marker: { color: TONES.error, symbol: "x", size: 6 },
  }];
  draw(element, ofRun(run, map.title), traces, {
    height: Math.min(560, Math.max(260, 100 + 16 * rows.length)), showlegend: false,
    xaxis: { title: { text: `${group.mode} step` }, tickvals: ticks, ticktext: ticks.map((column) => group.steps[column]), range: [-0.5, group.steps.length - 0.5], showgrid: false },
    yaxis: { tickvals: rows.filter((row) => row % every === 0), ticktext: short.filter((_, row) => row % every === 0), range: [rows.length - 0.5, -0.5], showgrid: false },
    ...marks([run], (finding) => (finding.mode === group.mode ? columnOf(finding.step) : null)),
  });
  element.on("plotly_click", ({ points }) => showTensor(map.rows[points[0].y].name, true));
}

function drawBars(element, run, bars) {
  const rows = bars.labels.map((_, row) => row);
  draw(element, ofRun(run, bars.title), [{ type: "bar", orientation: "h", x: bars.values, y: rows, marker: { color: COLORS[0] }, hoverinfo: "x" }], {
    height: Math.max(220, 90 + 18 * rows.length),
    yaxis: { tickvals: rows, ticktext: bars.labels.map(plain), autorange: "reversed" },
  });
}

function drawTime(element, run) {
  const workers = Object.entries(run.time.workers).slice(0, 32);
  const traces = Object.keys(run.time.phases).map((name, index) => ({
    type: "bar", orientation: "h", name, marker: { color: COLORS[index] },
    y: workers.map(([worker]) => plain(worker)), x: workers.map(([, each]) => each.phases[name]?.median_ms),
  }));
  draw(element, ofRun(run, "Median time of each phase"), traces, {
    height: 150 + 26 * workers.length, barmode: "stack", legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yref: "paper", yanchor: "bottom", traceorder: "normal" },
    xaxis: { title: { text: "ms" } }, yaxis: { autorange: "reversed" },
  });
}

function showTensor(name, scroll) {
  const element = byId("history");
  element.dataset.tensor = name;
  if (runs.some((run) => run.curves.some((curve) => curve.name === name))) {
    drawCurves(element, name, [name]);
  } else {
    const traces = [];
    let mode = null;
    runs.forEach((run, index) => {
      for (const group of run.histories.filter((each) => Object.hasOwn(each.tensors, name))) {
        mode = group.mode;
        rowsOf(unpack(group.tensors[name]), group.steps.length).forEach((values, column) => {
          const style = { line: { color: COLORS[column], width: 1.5, dash: ["solid", "dash", "dot"][index % 3] } };
          if (values.some((value) => value !== MISSING)) traces.push(...line(ofRun(run, columns[column]), group.steps, values, null, style));
        });
      }
    });
    const layout = { xaxis: { title: { text: `${mode ?? ""} step` } }, ...marks(runs, (finding) => (finding.mode === mode ? finding.step : null)) };
    drawLines(element, plain(traces.length ? name : `${name} has no numbers to plot`), traces, layout);
  }
  for (const row of byId("tensor-rows").children) row.classList.toggle("chosen", row.dataset.name === name);
  if (scroll) element.scrollIntoView();
}

const tensors = [...new Map(runs.flatMap((run) => run.tensors).map((tensor) => [tensor.name, tensor])).values()];

function listTensors() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const found = tensors.filter((each) => words.every((word) => `${each.name} ${each.layer ?? ""} ${each.kind}`.toLowerCase().includes(word)));
  const body = byId("tensor-rows");
  body.replaceChildren();
  for (const tensor of found.slice(0, MOST_ROWS)) {
    const row = body.insertRow();
    row.dataset.name = tensor.name;
    row.insertCell().append(Object.assign(document.createElement("button"), { textContent: tensor.name }));
    const shape = tensor.shape && (tensor.shape.join(" × ") || "()");
    for (const text of [tensor.kind, tensor.layer, tensor.dtype, shape, tensor.stored.join(", "), tensor.steps]) {
      row.insertCell().textContent = text ?? "";
    }
    row.lastChild.className = "number";
    row.onclick = () => showTensor(tensor.name, false);
  }
  const listed = found.length > MOST_ROWS ? `; the first ${MOST_ROWS} are listed` : "";
  byId("matches").textContent = `${found.length} of ${tensors.length} tensors${listed}`;
}

drawCharts();
runs.forEach((run, index) => {
  for (const group of run.histories) {
    for (const map of group.maps) drawMap(byId(`map-${map.key}-${index}`), run, group, map);
  }
  for (const bars of run.bars) drawBars(byId(`bars-${bars.key}-${index}`), run, bars);
  if (run.time) drawTime(byId(`time-${index}`), run);
});
listTensors();
if (tensors.length) {
  const blamed = runs.flatMap((run) => run.findings).find((finding) => finding.has_history);
  showTensor(blamed?.tensor ?? (tensors.find((each) => each.kind === "gradient") ?? tensors[0]).name, false);
}
byId("search").oninput = listTensors;
byId("log-scale").onchange = drawCharts;
for (const link of document.querySelectorAll("a[data-tensor]")) link.onclick = () => showTensor(link.dataset.tensor, false);
document.body.dataset.ready = "true";
