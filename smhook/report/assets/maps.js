// The layer-by-step heat maps.
const ROW_HEIGHT = 16; // as in the style sheet
const MOST_DECADES = 4; // on either side of the median, so that one run cannot take all colours
const VANISHED = 1e-4;

const isShare = (map) => map.key === "dead";
const cellsOf = (map) => (map.cells ??= rowsOf(unpack(map.values), map.steps.length));

// One scale for all the maps of a kind. It spans a decade or more, so that noise is no trend.
function scaleOf(maps) {
  if (isShare(maps[0])) return { low: 0, high: 1, shade: (value) => value };
  const positive = maps.flatMap(cellsOf).flat().filter((value) => value > 0 && !isBad(value));
  const sorted = Float32Array.from(positive.length ? positive : [1], Math.log10).sort();
  const middle = sorted[sorted.length >> 1], high = Math.min(sorted.at(-1), middle + MOST_DECADES);
  const low = Math.min(Math.max(sorted[0], middle - MOST_DECADES), high - 1);
  return { low, high, shade: (value) => (value > 0 ? Math.log10(value) : low) };
}

// What a folded row shows: a NaN, else a value that has vanished beside the others, else the largest.
function standout(rows, column, map) {
  const values = rows.map((row) => row.values[column]).filter((value) => value !== MISSING);
  if (!values.length) return MISSING;
  const [low, high] = [smallest(values), largest(values)];
  return !isShare(map) && !isBad(high) && low < high * VANISHED ? low : high;
}

function labelOf(node, isBlamed) {
  const { path, text, depth, isOpen, rows } = node;
  return { path, text, depth, isOpen, name: rows[0].name, isBlamed: !isOpen && rows.some(isBlamed) };
}

function rowLabel({ path, text, depth, isOpen, name, isBlamed }) {
  const style = `padding-left: ${8 * depth}px`, className = isBlamed ? "blamed" : "";
  const button = make("button", { title: path, ariaExpanded: isOpen, className, style }, text);
  button.onclick = () => {
    if (isOpen === undefined) return chooseTensor(name, true);
    folds.set(path, !isOpen);
    showMaps();
  };
  return button;
}

function cellMarkers(cells, isMarked, marker) {
  const x = [], y = [];
  cells.forEach((values, row) => values.forEach((value, column) => {
    if (isMarked(value)) x.push(column), y.push(row);
  }));
  return { x, y, marker, mode: "markers", hoverinfo: "skip" };
}

function heatTrace(map, nodes, cells, scale) {
  const spans = map.steps.map((first, at) => [...new Set([first, map.last_steps[at]])].join(" to "));
  const hover = (row) => (value, at) => `${row}<br>step ${spans[at]}: ${value.toPrecision(3)}`;
  const shade = (value) => (isBad(value) || value === MISSING ? null : scale.shade(value));
  const colorbar = { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, y: 1, yanchor: "top" };
  const length = { lenmode: "pixels", len: Math.min(200, Math.max(60, ROW_HEIGHT * nodes.length)) };
  return {
    type: "heatmap", z: cells.map((values) => values.map(shade)), zmin: scale.low, zmax: scale.high,
    text: cells.map((values, row) => values.map(hover(plain(nodes[row].path)))),
    hoverinfo: "text", hoverongaps: false,
    colorscale: isShare(map) ? [[0, theme("chosen")], [1, "#a03cdc"]] : "Viridis",
    colorbar: { ...colorbar, ...length, ...(isShare(map) ? { tickformat: ".0%" } : logTicks(scale)) },
  };
}

function logTicks({ low, high }) {
  const tickvals = [low, (low + high) / 2, high];
  return { tickvals, ticktext: tickvals.map((power) => (10 ** power).toExponential(0)) };
}

// Columns are saved steps, not time: the first ten steps would otherwise be slivers.
function columnAxis(series, { steps }) {
  const every = Math.ceil(steps.length / (innerWidth < 600 ? 4 : 8));
  const tickvals = steps.map((_, column) => column).filter((column) => column % every === 0);
  const places = placed(series, tickvals.map((column) => steps[column]));
  const ticktext = places.map((x) => (isOverTime() ? x.toPrecision(2) : x));
  return { title: axisTitle(), tickvals, ticktext, range: [-0.5, steps.length - 0.5], showgrid: false };
}

function columnOf(map, step) {
  const column = Math.max(0, map.steps.findLastIndex((first) => first <= step));
  return step > map.last_steps[column] ? column + 0.5 : column;
}

function mapFigure(series, map, scale) {
  const all = map.rows.map((name, at) => ({ name, layer: tensorOf(name).layer, values: cellsOf(map)[at] }));
  const isShown = (row) => matches("layer-search", `${row.layer ?? ""} ${row.name}`);
  const blamed = tensorOf(state.blamed)?.layer;
  const isBlamed = (row) => Boolean(blamed) && row.layer === blamed;
  const nodes = unfolded(treeOf(map.tree, all, isShown), isBlamed);
  const cells = nodes.map((node) =>
    map.steps.map((_, at) => standout(node.isOpen ? [] : node.rows, at, map)));
  const traces = [
    heatTrace(map, nodes, cells, scale),
    cellMarkers(cells, isBad, { color: theme("error"), symbol: "x", size: 7 }),
    cellMarkers(cells, (x) => x === 0 && !isShare(map), { color: "white", symbol: "circle-open", size: 5 }),
  ];
  const count = Math.max(nodes.length, 4);
  const layout = {
    height: MARGIN.t + ROW_HEIGHT * count + MARGIN.b,
    margin: { r: 60, autoexpand: false }, // or the rows would part from their labels
    xaxis: columnAxis(series, map),
    yaxis: { range: [count - 0.5, -0.5], visible: false, fixedrange: true },
    ...marks([series], (_, step) => columnOf(map, step)),
  };
  const title = titled(series, map.title) + (nodes.length ? "" : ": no layer matches");
  const isRed = (row) => row.layer && data.marks[series].some((mark) => mark.layer === row.layer);
  return { title, traces, layout, labels: nodes.map((node) => labelOf(node, isRed)) };
}

// Maps of a kind are neighbours.
function showMaps() {
  const all = allSeries().flatMap((series) => data.maps[series].map((map) => ({ series, map })));
  const elements = [...Map.groupBy(all, ({ map }) => map.key).values()].flatMap((some) => {
    const scale = scaleOf(some.map(({ map }) => map));
    return some.map(({ series, map }) => showFigure(`map-${map.key}-${series}`, mapFigure(series, map, scale)));
  });
  setChildren(byId("maps"), elements);
}
