// The table of tensors, and the histories that are open.
const MOST_LISTED = 500;
const tableRows = new Map();
let tensors = new Map();

const tensorOf = (name) => tensors.get(name);

function indexTensors() {
  tensors = new Map(data.tensors.map(([name, kind, layer, dtype, shape, stored, steps]) => {
    const cells = [kind, layer, dtype, shape && (shape.join(" × ") || "()"), stored.join(", "), steps];
    return [name, { name, kind, layer, cells }];
  }));
}

function matches(fieldId, text) {
  const words = byId(fieldId).value.toLowerCase().split(/\s+/);
  return words.every((word) => text.toLowerCase().includes(word));
}

function tableRow({ name, cells }) {
  if (!tableRows.has(name)) {
    const first = make("td", {}, make("button", {}, name)), onclick = () => chooseTensor(name, false);
    tableRows.set(name, make("tr", { onclick }, first, ...cells.map(() => make("td"))));
  }
  const row = tableRows.get(name);
  cells.forEach((cell, at) => setText(row.cells[at + 1], String(cell ?? "")));
  row.classList.toggle("chosen", name === state.tensor);
  return row;
}

function listTensors() {
  const isFound = ({ name, layer, kind }) => matches("search", `${name} ${layer ?? ""} ${kind}`);
  const found = [...tensors.values()].filter(isFound);
  setChildren(byId("tensor-rows"), found.slice(0, MOST_LISTED).map(tableRow));
  const listed = found.length > MOST_LISTED ? `; the first ${MOST_LISTED} are listed` : "";
  setText(byId("matches"), `${found.length} of ${tensors.size} tensors${listed}`);
}

function chooseTensor(name, scroll) {
  state.tensor = name;
  showHistories();
  listTensors();
  if (scroll) byId("history").scrollIntoView();
}

const openEvidence = () => [...document.querySelectorAll(".evidence[open] [data-history]")];

function showHistories() {
  showMemory();
  for (const slot of openEvidence()) {
    const id = `evidence ${slot.closest("details").dataset.key}`, series = [Number(slot.dataset.series)];
    const names = shownWith(slot.dataset.history);
    setChildren(slot, names.map((name, at) => showFigure(`${id} ${at}`, historyFigure(name, series))));
  }
  if (state.tensor) {
    setChildren(byId("chosen"), [showFigure("history", historyFigure(state.tensor, allSeries()))]);
  }
  state.wanted = [state.tensor, ...openEvidence().map((slot) => slot.dataset.history)].filter(Boolean);
  dispatchEvent(new Event("wanted"));
}
