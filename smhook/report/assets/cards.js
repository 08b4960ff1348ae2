// A card holds one plot. It is drawn when it comes near the screen, and again only if it changes.
const cards = new Map();
const MARGIN = { l: 8, r: 12, t: 28, b: 40 };
const CONFIG = {
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  // Buttons are named one by one, since Plotly's own choice has one that uploads the plot.
  modeBarButtons: [["autoScale2d", "toImage"]],
  showSendToCloud: false,
};

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads a little HTML in its labels, and names from a run must stay text.
const plain = (text) => String(text).replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

const nearScreen = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const card = cards.get(target.id);
    card.isNear = isIntersecting;
    if (isIntersecting) drawSoon(card);
  }
}, { rootMargin: "300px" });

// A card also narrows when a new one comes to stand beside it.
const resized = new ResizeObserver((entries) => {
  for (const card of entries.map(({ target }) => cards.get(target.id))) {
    if (card.plot.layout && card.plot.layout.width !== card.plot.offsetWidth) redraw(card);
  }
});

addEventListener("load", () => cards.forEach((card) => card.isNear && drawSoon(card)));
addEventListener("beforeprint", () => cards.forEach(draw));

function newCard(id) {
  const [labels, plot, legend] = ["labels", "plot", "legend"].map((className) => make("div", { className }));
  const title = make("h3"), drawing = make("div", { className: "drawing" }, labels, plot);
  const element = make("div", { id, className: "card figure" }, title, drawing, legend);
  cards.set(id, { element, title, labels, plot, legend, zoom: {} });
  nearScreen.observe(element);
  resized.observe(element);
  return cards.get(id);
}

// A figure has a title, traces and a layout. The reader's zoom lasts while its `view` is the same.
function showFigure(id, figure) {
  const card = cards.get(id) ?? newCard(id);
  const signature = JSON.stringify([figure, theme("ink")]);
  if (signature !== card.signature) {
    if (figure.view !== card.figure?.view) card.zoom = {};
    if (figure.title !== card.figure?.title) card.hidden = new Set(figure.hidden);
    Object.assign(card, { figure, signature });
    setText(card.title, figure.title);
    card.plot.style.height = `${figure.layout.height}px`;
    card.labels.replaceChildren(...(figure.labels ?? []).map(rowLabel));
    card.legend.replaceChildren(...legendOf(card));
    redraw(card);
  }
  return card.element;
}

function redraw(card) {
  card.plot.dataset.drawn = false;
  if (card.isNear) drawSoon(card);
}

// Each in a task of its own, so that the page answers in between.
const drawSoon = (card) => setTimeout(draw, 0, card);

function draw(card) {
  const { plot, figure } = card;
  if (plot.dataset.drawn === "true" || !plot.offsetWidth || !window.Plotly) return;
  const isFirst = !plot.data;
  const traces = figure.traces.map((trace) => ({ ...trace, visible: !card.hidden.has(trace.name) }));
  Plotly.react(plot, traces, layoutOf(card), CONFIG);
  plot.dataset.drawn = true;
  if (isFirst) plot.on("plotly_relayout", (change) => keepZoom(card, change));
}

function layoutOf({ figure, zoom, plot }) {
  const axis = (name) => ({
    gridcolor: theme("line"), zeroline: false, automargin: !figure.labels, exponentformat: "e",
    ...figure.layout[name], ...(zoom[name] && { range: zoom[name] }),
  });
  return structuredClone({
    ...figure.layout,
    width: plot.offsetWidth,
    margin: { ...MARGIN, ...figure.layout.margin },
    font: { family: "system-ui, sans-serif", size: 12, color: theme("ink") },
    paper_bgcolor: theme("card"),
    plot_bgcolor: theme("card"),
    showlegend: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must scroll the page
    xaxis: axis("xaxis"),
    yaxis: axis("yaxis"),
  });
}

function keepZoom(card, change) {
  for (const name of ["xaxis", "yaxis"]) {
    if (change[`${name}.autorange`]) {
      delete card.zoom[name];
      redraw(card);
    } else if (Object.keys(change).some((key) => key.startsWith(`${name}.range`))) {
      card.zoom[name] = [...card.plot.layout[name].range];
    }
  }
}

// Not Plotly's legend, which cuts long names and takes the room of a narrow plot.
function legendOf(card) {
  const named = card.figure.traces.filter((trace) => trace.meta);
  return [...new Map(named.map((trace) => [trace.name, trace.meta])).entries()].map(([name, meta]) => {
    const sign = make("span", { textContent: meta.sign, style: `color: ${meta.color}` });
    const button = make("button", { ariaPressed: !card.hidden.has(name) }, sign, meta.label);
    button.onclick = () => {
      if (!card.hidden.delete(name)) card.hidden.add(name);
      button.ariaPressed = !card.hidden.has(name);
      redraw(card);
    };
    return button;
  });
}

// What a trace needs to be in the legend.
const inLegend = (label, sign, color) => ({ name: plain(label), meta: { label, sign, color } });
