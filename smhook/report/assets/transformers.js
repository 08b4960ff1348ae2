// The evidence of attention and of routers, from the probes' curves.
const LOGIT = "probe/attention/logit/", ENTROPY = "probe/attention/entropy/";
const CHOICES = "probe/experts/choices/", SHARE = "probe/experts/share/";
const IDLE = 0.05; // of an even share, as in router_collapse

// The histories that make up a tensor's evidence.
const shownWith = (name) => (name.startsWith(LOGIT) ? [name, name.replace(LOGIT, ENTROPY)] : [name]);

function attentionFigure(name, someSeries) {
  const isLogit = name.startsWith(LOGIT);
  const title = `${isLogit ? "Largest attention logit" : "Attention entropy (nats)"} in ${tensorOf(name).layer}`;
  const lines = someSeries.flatMap((series) => curvesOf(series, [name]));
  // Growth by orders of magnitude is what this shows, so no part is cut off.
  const figure = linesFigure(title, lines, someSeries, isLogit, false);
  return { ...figure, layout: { ...figure.layout, height: 190 } };
}

// Curves are thinned one by one, so a share lasts until its curve's next point.
function sharesAt(steps, curve) {
  const values = unpack(curve.values);
  let at = 0;
  return steps.map((step) => {
    while (curve.steps[at + 1] <= step) at++;
    return values[at];
  });
}

function expertsFigure(name, series) {
  const stem = `${name.replace(CHOICES, SHARE)}/`, number = (curve) => Number(curve.name.slice(stem.length));
  const curves = data.curves[series].filter((curve) => curve.name.startsWith(stem));
  curves.sort((a, b) => number(a) - number(b));
  const steps = [...new Set(curves.flatMap((curve) => curve.steps))].sort((a, b) => a - b);
  const cells = curves.map((curve) => sharesAt(steps, curve)), columns = { steps, last_steps: steps };
  const rowHeight = Math.max(2, Math.min(22, 400 / curves.length));
  const heat = {
    type: "heatmap", z: cells, zmin: 0, customdata: cells.map(() => steps),
    hovertemplate: "expert %{y} at step %{customdata}: %{z:.1%}<extra></extra>",
    colorscale: [[0, theme("card")], [1, theme("info")]],
    colorbar: { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, tickformat: ".0%" },
  };
  const ring = { color: theme("error"), symbol: "circle-open", size: Math.min(6, rowHeight) };
  const idle = cellMarkers(cells, (share) => share <= IDLE / curves.length, ring);
  const layout = {
    height: MARGIN.t + Math.max(90, rowHeight * curves.length) + MARGIN.b,
    xaxis: columnAxis(series, columns),
    yaxis: {
      title: { text: "expert" }, range: [curves.length - 0.5, -0.5], dtick: Math.ceil(curves.length / 16),
      showgrid: false,
    },
    ...marks([series], (_, step) => columnOf(columns, step)),
  };
  const title = titled(series, `Each expert's share of the tokens in ${tensorOf(name).layer}`);
  return { title, traces: [heat, { ...idle, ...inLegend("idle", "○", theme("error")) }], layout };
}

// Null for any other tensor. Of compared runs, the experts of the one with the finding are shown.
function transformerFigure(name, someSeries) {
  const holders = someSeries.filter((series) => data.curves[series].some((curve) => curve.name === name));
  if (!holders.length) return null;
  if (name.startsWith(LOGIT) || name.startsWith(ENTROPY)) return attentionFigure(name, holders);
  const blamed = holders.find((series) => data.marks[series].some((mark) => mark.tensor === name));
  return name.startsWith(CHOICES) ? expertsFigure(name, blamed ?? holders[0]) : null;
}
