// Unfolds a map's rows by the model's own tree. A row has a name, a layer and its values.
const MOST_ROWS_UNFOLDED = 64;
// What the reader has opened or closed, by path. All maps follow it.
const folds = new Map();

// A stored node is a row's number, or a path and its children. Only the rows that are shown stay.
function treeOf(stored, rows, isShown) {
  const ofLayer = Map.groupBy(rows, (row) => row.layer);
  const nodesOf = (node) => {
    if (!Array.isArray(node)) {
      const { layer, name } = rows[node], path = layer && ofLayer.get(layer).length === 1 ? layer : name;
      return isShown(rows[node]) ? [{ path, rows: [rows[node]] }] : [];
    }
    const children = node.slice(1).flatMap(nodesOf);
    return children.length > 1 ? [{ path: node[0], rows: children.flatMap((x) => x.rows), children }] : children;
  };
  return stored.flatMap(nodesOf);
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
