// A series is one training of one run. These are its numbers, its colour and its place on the axis.
const MISSING = Math.fround(-3.4028234663852886e38);
const TIME_UNITS = [["hours", 3600], ["minutes", 60], ["seconds", 1]];

const isBad = (value) => !Number.isFinite(value);
const allSeries = () => data.label.map((_, index) => index);
const isComparing = () => data.label.length > 1;
const titled = (series, text) => (isComparing() ? `${data.label[series]}: ${text}` : text);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function unpack(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return Array.from(new Float32Array(bytes.buffer));
}

function rowsOf(values, width) {
  const length = values.length / width;
  return Array.from({ length }, (_, row) => values.slice(row * width, (row + 1) * width));
}

function color(index) {
  return theme("colors").split(" ")[index] ?? `hsl(${60 + ((index * 97) % 260)}, 55%, 50%)`;
}

// Where runs are compared, a colour means the same run in every plot.
const colorOf = (series, otherwise) => (isComparing() ? color(series) : otherwise);

const isOverTime = () => byId("axis").value === "time";

function timeUnit() {
  const longest = largest(data.axis.map((axis) => axis.seconds.at(-1) ?? 0));
  return TIME_UNITS.find(([, seconds]) => longest >= 3 * seconds) ?? TIME_UNITS.at(-1);
}

function axisTitle() {
  const modes = [...new Set(data.axis.map((axis) => axis.mode))].join(" or ");
  return { text: isOverTime() ? timeUnit()[0] : `${modes.replace("TRAIN", "training")} step`, standoff: 6 };
}

// Ascending steps as they lie on the chosen axis.
function placed(series, wanted) {
  const { steps, seconds } = data.axis[series];
  if (!isOverTime() || !steps.length) return wanted;
  const [, unit] = timeUnit();
  let before = 0;
  return wanted.map((step) => {
    while (steps[before + 1] <= step) before++;
    const after = Math.min(before + 1, steps.length - 1);
    const share = after === before ? 0 : (step - steps[before]) / (steps[after] - steps[before]);
    return (seconds[before] + share * (seconds[after] - seconds[before])) / unit;
  });
}

// A dashed line at each finding, and each rule's name once.
function marks(someSeries, xOf = (series, step) => placed(series, [step])[0]) {
  const shapes = [], labels = new Map();
  for (const series of someSeries) {
    for (const { rule, severity, at } of data.marks[series].filter((mark) => mark.plot !== "time")) {
      const x = xOf(series, at), color = theme(severity);
      const line = { color: colorOf(series, color), width: 1.5, dash: "dash" };
      shapes.push({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line });
      const xanchor = x > xOf(series, data.axis[series].steps.at(-1)) / 2 ? "right" : "left";
      if (!labels.has(rule)) labels.set(rule, { x, xanchor, text: plain(rule), font: { color, size: 11 } });
    }
  }
  const above = { y: 1, yref: "paper", yanchor: "bottom", showarrow: false, bgcolor: theme("card") };
  const annotations = [...labels.values()].map((label, row) => ({ ...label, ...above, yshift: -16 * row }));
  return { shapes, annotations };
}
