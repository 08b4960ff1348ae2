// Figures of lines: the curves, and a tensor's history.
const MOST_CHARTS_OPEN = 12;
const DASHES = [["solid", "──"], ["dot", "┈┈"], ["dash", "╌╌"], ["dashdot", "─·"], ["longdash", "— —"]];
// Values that have no place on the axis are drawn at its edge.
const STRAYS = {
  bad: { label: "NaN or infinite", symbol: "x", sign: "✕", y: 0.97 },
  above: { label: "above the chart", symbol: "triangle-up", sign: "▲", y: 0.92 },
  below: { label: "below the chart", symbol: "triangle-down", sign: "▼", y: 0.03 },
  zero: { label: "zero or negative", symbol: "circle-open", sign: "○", y: 0.03 },
};

// A line has a series, label, steps, values, color, dash and isEvaluation. This drops its unsaved points.
function saved(line) {
  const isSaved = (_, at) => line.values[at] !== MISSING;
  return { ...line, steps: line.steps.filter(isSaved), values: line.values.filter(isSaved) };
}

// The range that shows the sound lines, if others have diverged so far as to flatten them.
function soundRange(lines, title, isLog) {
  if (byId("whole-range").checked || title.startsWith("learning_rate")) return null;
  const drawn = lines.map((line) => line.values.filter((y) => !isBad(y) && (y > 0 || !isLog)));
  const peaks = drawn.map((values) => largest(values.map(Math.abs)));
  const starts = drawn.map((values, at) => (lines[at].isEvaluation ? [] : values.slice(0, 1)));
  const peakOf = (series) => largest(peaks.filter((_, at) => lines[at].series === series));
  const limit = /^loss$/i.test(title)
    ? 20 * largest(starts.flat().map(Math.abs))
    : 100 * smallest(allSeries().map(peakOf).filter((peak) => peak > 0));
  if (!(limit > 0 && largest(peaks) > limit)) return null;
  const beforeDiverging = (values) => values.filter((y) => Math.abs(y) <= limit / 10);
  const kept = drawn.flatMap((values, at) => (peaks[at] > limit ? beforeDiverging(values) : values));
  if (kept.length < drawn.flat().length / 20) return null; // no divergence: it merely began near zero
  const [low, high] = [smallest(kept), largest(kept)], pad = (high - low) / 8 || Math.abs(high) / 8;
  return isLog ? [low / 1.2, high * 1.5] : [low - pad / 2, high + pad];
}

function strayKind(value, range, isLog) {
  if (isBad(value)) return "bad";
  if (isLog && value <= 0) return "zero";
  return range && (value > range[1] ? "above" : value < range[0] ? "below" : null);
}

function tracesOf(line, range, isLog) {
  const x = placed(line.series, line.steps), [dash, sign] = DASHES[line.dash % DASHES.length];
  const kinds = line.values.map((value) => strayKind(value, range, isLog));
  const y = line.values.map((value, at) => (["bad", "zero"].includes(kinds[at]) ? null : value));
  const isSparse = y.filter((value) => value !== null).length < 30;
  const hovertemplate = `%{text} at step %{customdata}<extra>${plain(line.label)}</extra>`;
  const traces = [{
    ...inLegend(line.label, sign, line.color), x, y, customdata: line.steps,
    hovertemplate: hovertemplate.replace("%{text}", "%{y:.4g}"),
    mode: isSparse ? "lines+markers" : "lines", marker: { size: line.isEvaluation ? 6 : 4 },
    line: { color: line.color, width: 1.5, dash },
  }];
  for (const kind of new Set(kinds.filter(Boolean))) {
    const stray = STRAYS[kind], pick = (values) => values.filter((_, at) => kinds[at] === kind);
    const color = colorOf(line.series, kind === "bad" ? theme("error") : line.color);
    traces.push({
      ...inLegend(titled(line.series, stray.label), stray.sign, color), hovertemplate,
      x: pick(x), y: pick(x).map(() => stray.y), yaxis: "y2", customdata: pick(line.steps),
      text: pick(line.values).map((value) => value.toPrecision(4)),
      mode: "markers", marker: { color, symbol: stray.symbol, size: 7 },
    });
  }
  return traces;
}

function linesFigure(title, allLines, someSeries, isLog = false, isCut = true) {
  const lines = allLines.map(saved).filter((line) => line.steps.length);
  const range = isCut ? soundRange(lines, title, isLog) : null;
  const levels = new Set(lines.flatMap((line) => line.values).filter(Number.isFinite)), [level] = levels;
  // Plotly would draw a small constant, such as a learning rate, on an axis from -1 to 1.
  const flat = levels.size === 1 && level > 0 && !isLog ? [0, 2 * level] : undefined;
  const traces = lines.flatMap((line) => tracesOf(line, range, isLog));
  const layout = {
    height: 250,
    xaxis: { title: axisTitle() },
    yaxis: { type: isLog ? "log" : "linear", range: (isLog ? range?.map(Math.log10) : range) ?? flat },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    ...marks(someSeries),
  };
  traces.sort((a, b) => Boolean(a.yaxis) - Boolean(b.yaxis));
  return { title, traces, layout, view: [title, isLog, isOverTime() && timeUnit()].join() };
}

function curvesOf(series, names) {
  const chosen = data.curves[series].filter((curve) => names.includes(curve.name));
  // A loss module's output often is the step's loss, and one line is enough for both.
  const losses = chosen.filter((curve) => curve.name === "loss").map((curve) => curve.values);
  const curves = chosen.filter((curve) => curve.name === "loss" || !losses.includes(curve.values));
  return curves.map((curve, index) => {
    const differ = (key) => curves.some((other) => other[key] !== curve[key]);
    const showsName = differ("name") || curve.mode === "GLOBAL";
    const showsMode = curve.mode !== "GLOBAL" && (differ("mode") || !showsName);
    const label = [showsName && curve.name, showsMode && curve.mode].filter(Boolean).join(" ");
    return {
      series, label: titled(series, label), steps: curve.steps, values: unpack(curve.values),
      color: colorOf(series, color(index)), dash: isComparing() ? index : 0,
      isEvaluation: curve.mode !== data.axis[series].mode,
    };
  });
}

function curvesFigure(title, names, someSeries) {
  const lines = someSeries.flatMap((series) => curvesOf(series, names));
  return linesFigure(title, lines, someSeries, byId("log-scale").checked);
}

function statisticsOf(series, name, isAlone) {
  const histories = data.histories[series].filter((each) => Object.hasOwn(each.tensors, name));
  return histories.flatMap(({ mode, steps, tensors }, index) => {
    const isEvaluation = mode !== data.axis[series].mode;
    const lines = rowsOf(unpack(tensors[name]), steps.length).map((values, column) => {
      const text = data.columns[column] + (isEvaluation ? ` ${mode}` : "");
      const label = isAlone ? text : titled(series, text);
      const style = { color: colorOf(series, color(column)), dash: isComparing() ? column : index };
      return { series, label, steps, values, isEvaluation, ...style };
    });
    return isAlone ? lines : [{ ...lines[data.columns.indexOf(byId("statistic").value)], dash: index }];
  });
}

function historyFigure(name, someSeries) {
  const ofTransformer = transformerFigure(name, someSeries);
  if (ofTransformer) return ofTransformer;
  const isCurve = someSeries.some((series) => data.curves[series].some((curve) => curve.name === name));
  if (isCurve) return curvesFigure(name, [name], someSeries);
  const lines = someSeries.flatMap((series) => statisticsOf(series, name, someSeries.length === 1));
  const isComing = data.asked && !data.asked.includes(name); // a live page fetches each as it is wanted
  const title = lines.length || isComing ? name : `${name} has no numbers to plot`;
  // An output's norm grows with the batch, and would flatten its other statistics.
  const hidden = /output|prediction|batch/.test(tensorOf(name)?.kind) ? ["l2", "l2 EVAL"] : [];
  return { ...linesFigure(title, lines, someSeries), hidden };
}

function showCharts() {
  const charts = Map.groupBy(data.charts.flat(), (chart) => chart.title);
  const elements = [...charts].map(([title, each]) => {
    const names = each.flatMap((chart) => chart.names);
    return showFigure(`chart ${title}`, curvesFigure(title, names, allSeries()));
  });
  const rest = elements.splice(MOST_CHARTS_OPEN);
  setChildren(byId("charts"), elements);
  setChildren(byId("more-charts"), rest);
  byId("more").hidden = !rest.length;
  setText(byId("more").firstChild, `${rest.length} more chart${rest.length > 1 ? "s" : ""}`);
}
