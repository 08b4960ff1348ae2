// Memory over the steps, as the evidence of a leak or a kill.
function memoryFigure(lines) {
  const highest = largest(lines.flatMap((line) => line.bytes));
  const [unit, size] = highest < 2e9 ? ["MB", 1e6] : ["GB", 1e9];
  const traces = lines.flatMap(({ label, steps, bytes, limit }, at) => {
    const trace = (name, sign, x, y, dash) => ({
      ...inLegend(name, sign, color(at)), x, y: y.map((value) => value / size),
      mode: "lines", line: { color: color(at), width: 1.5, dash },
      hovertemplate: `%{y:.4g} ${unit} at global step %{x}<extra>${plain(name)}</extra>`,
    });
    const used = trace(label, "──", steps, bytes, "solid");
    // A limit that is far away would flatten the line.
    if (limit > 3 * highest) return [used];
    return [used, trace(`limit of ${label}`, "╌╌", [steps[0], steps.at(-1)], [limit, limit], "dash")];
  });
  const xaxis = { title: { text: "global step", standoff: 6 } };
  return { title: `Memory, in ${unit}`, traces, layout: { height: 260, xaxis, yaxis: { rangemode: "tozero" } } };
}

function showMemory() {
  for (const slot of document.querySelectorAll(".evidence[open] [data-memory]")) {
    const figure = memoryFigure(JSON.parse(slot.dataset.memory));
    setChildren(slot, [showFigure(`memory ${slot.closest("details").dataset.key}`, figure)]);
  }
}
