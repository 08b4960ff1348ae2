// Figures of bars: a booster's features, and the phases of a step. Compared ones share their scale.
const BAR = { type: "bar", orientation: "h" };

function barsLayout(labels, xaxis) {
  const tickvals = labels.map((_, row) => row);
  const yaxis = { tickvals, ticktext: labels.map(plain), autorange: "reversed" };
  return { height: 90 + 20 * labels.length, barmode: "stack", xaxis, yaxis };
}

function featuresFigure(series, bars) {
  const alike = data.bars.flat().filter((each) => each.key === bars.key).flatMap((each) => each.values);
  const range = [1.05 * smallest([0, ...alike]), 1.05 * largest([0, ...alike])];
  const trace = { ...BAR, x: bars.values, marker: { color: color(series) }, hoverinfo: "x" };
  return { title: titled(series, bars.title), traces: [trace], layout: barsLayout(bars.labels, { range }) };
}

function timeFigure(series) {
  const times = data.time.filter(Boolean), { phases, workers } = data.time[series];
  const names = [...new Set(times.flatMap((time) => Object.keys(time.phases)))];
  const total = (worker) => Object.values(worker.phases).reduce((sum, phase) => sum + phase.median_ms, 0);
  const longest = largest(times.flatMap((time) => Object.values(time.workers).map(total)));
  const traces = Object.keys(phases).map((name) => {
    const x = Object.values(workers).map((worker) => worker.phases[name]?.median_ms);
    // Counted from the end, as the first colours are the runs'.
    const shade = color(11 - names.indexOf(name));
    return { ...BAR, ...inLegend(name, "■", shade), x, marker: { color: shade } };
  });
  const layout = barsLayout(Object.keys(workers), { title: { text: "ms" }, range: [0, 1.05 * longest] });
  return { title: titled(series, "Median time of each phase"), traces, layout };
}

function showBars() {
  const features = (series) =>
    data.bars[series].map((bars) => showFigure(`bars-${bars.key}-${series}`, featuresFigure(series, bars)));
  setChildren(byId("bars"), allSeries().flatMap(features));
  const timed = allSeries().filter((series) => data.time[series]);
  setChildren(byId("times"), timed.map((series) => showFigure(`time-${series}`, timeFigure(series))));
}
