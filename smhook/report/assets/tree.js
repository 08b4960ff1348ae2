// Folds a map's rows by the model's own tree. A row has a name, a layer and its values.
const MOST_BRANCHES = 48, MOST_ROWS_UNFOLDED = 64;
// What the reader has opened or closed, by path. All maps follow it.
const folds = new Map();

function treeOf(rows) {
  const ofLayer = Map.groupBy(rows, (row) => row.layer);
  const leaves = rows.map((row) => ({
    ...row,
    parts: (row.layer || row.name).split(/(?=[./])/),
    path: row.layer && ofLayer.get(row.layer).length === 1 ? row.layer : row.name,
  }));
  return branchesOf(leaves, 0);
}

function branchesOf(rows, depth) {
  const groups = Map.groupBy(rows, (row) => row.parts[depth] ?? row);
  return bundled([...groups.values()].map((some) => nodeOf(some, depth + 1)));
}

function nodeOf(rows, depth) {
  const [{ parts, path }] = rows;
  if (rows.length === 1) return { path, rows };
  while (depth < parts.length && rows.every((row) => row.parts[depth] === parts[depth])) depth++;
  return { path: parts.slice(0, depth).join(""), rows, children: branchesOf(rows, depth) };
}

// A flat model has no tree to go by, so neighbours are folded together.
function bundled(nodes) {
  if (nodes.length <= MOST_BRANCHES) return nodes;
  const size = Math.max(8, Math.ceil(nodes.length / MOST_BRANCHES));
  return [...Map.groupBy(nodes, (_, at) => Math.floor(at / size)).values()].map((some) => ({
    path: `${some[0].path} … ${some.at(-1).path}`,
    rows: some.flatMap((node) => node.rows),
    children: bundled(some),
  }));
}

// As many whole levels as stay readable.
function levelsToOpen(nodes, count = nodes.length) {
  const below = nodes.flatMap((node) => node.children ?? []);
  const fits = below.length && count + below.length <= MOST_ROWS_UNFOLDED;
  return fits ? 1 + levelsToOpen(below, count + below.length) : 0;
}

// The nodes to draw, from the top. The way to a blamed row is open.
function unfolded(nodes, isBlamed, levels = levelsToOpen(nodes), parent = null) {
  return nodes.flatMap((node) => {
    const isOpen = node.children && (folds.get(node.path) ?? (levels > 0 || node.rows.some(isBlamed)));
    const isWithin = parent && node.path.startsWith(`${parent.path}.`);
    const text = isWithin ? node.path.slice(parent.path.length + 1) : node.path;
    const shown = { ...node, isOpen, text, depth: parent ? parent.depth + 1 : 0 };
    return [shown, ...(isOpen ? unfolded(node.children, isBlamed, levels - 1, shown) : [])];
  });
}
