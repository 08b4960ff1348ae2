// Puts the report together, at first and after every change.
// The tensor that is chosen, the one whose layer the maps point out, and all that show a history.
const state = { tensor: null, blamed: null, wanted: [] };

function showSections() {
  const contents = { curves: data.charts, layers: data.maps, features: data.bars, time: data.time };
  for (const [id, content] of Object.entries({ ...contents, tensors: data.tensors })) {
    byId(id).hidden = document.querySelector(`nav [href="#${id}"]`).hidden = !content.flat().some(Boolean);
  }
  byId("compared").hidden = !isComparing();
}

function show() {
  indexTensors();
  state.blamed ??= data.marks.flat().find((mark) => mark.layer)?.tensor;
  const gradient = [...tensors.values()].find((each) => each.kind === "gradient");
  state.tensor ??= state.blamed ?? gradient?.name ?? data.tensors[0]?.[0];
  showSections();
  showCharts();
  showMaps();
  showBars();
  showHistories();
  listTensors();
}

function followFinding({ target }) {
  if (!target.dataset.tensor) return;
  state.tensor = state.blamed = target.dataset.tensor;
  byId("layer-search").value = "";
  folds.clear();
  show();
}

for (const id of ["axis", "log-scale", "whole-range", "statistic"]) byId(id).onchange = show;
byId("search").oninput = listTensors;
byId("layer-search").oninput = showMaps;
byId("findings").addEventListener("click", followFinding);
byId("findings").addEventListener("toggle", showHistories, true);
// In a notebook's frame, a link to a section would lead to the notebook's own address.
if (location.protocol === "about:") {
  addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#"]');
    if (link) event.preventDefault(), byId(link.getAttribute("href").slice(1))?.scrollIntoView();
  });
}
matchMedia("(prefers-color-scheme: dark)").onchange = show;
show();
document.body.dataset.ready = "true";
