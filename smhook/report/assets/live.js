// Asks the server for the parts of the page that have changed, and puts them in.
const PAUSE_MS = 1500, PATIENCE_MS = 120_000;
// The HTML that each element was made from, before the reader or a plot changed it.
const sources = new WeakMap();
let wake = () => {};

function patch(parent, html) {
  const fresh = make("template", { innerHTML: html }).content;
  const old = Map.groupBy(parent.children, (child) => sources.get(child) ?? child.outerHTML);
  const folded = (root) => [...root.querySelectorAll("details[data-key]")];
  const wasOpen = new Map(folded(parent).map((each) => [each.dataset.key, each.open]));
  const scrolled = [...parent.querySelectorAll(":scope > .scroll")].map((each) => each.scrollLeft);
  setChildren(parent, [...fresh.children].map((child) => {
    sources.set(child, child.outerHTML);
    return old.get(child.outerHTML)?.shift() ?? child;
  }));
  for (const each of folded(parent)) each.open = wasOpen.get(each.dataset.key) ?? each.open;
  parent.querySelectorAll(":scope > .scroll").forEach((each, at) => (each.scrollLeft = scrolled[at] ?? 0));
}

async function fetchNews() {
  const query = new URLSearchParams(location.search);
  query.set("have", Object.values(data.digests).join());
  for (const name of state.wanted) query.append("tensor", name);
  const response = await fetch(`news?${query}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function takeIn({ texts, parts, digests }) {
  if (!Object.keys({ ...texts, ...parts }).length) return;
  Object.assign(data, parts, { digests });
  for (const [id, html] of Object.entries(texts)) patch(byId(id), html);
  document.title = data.title;
  show();
}

async function follow() {
  while (true) {
    const woken = new Promise((resolve) => (wake = resolve));
    try {
      takeIn(await fetchNews());
      byId("trouble").hidden = true;
    } catch (error) {
      // A page that has stopped must not pass for a quiet run.
      setText(byId("trouble"), `This page is out of date: ${error.message}`);
      byId("trouble").hidden = false;
    }
    setTimeout(wake, PAUSE_MS);
    await woken;
  }
}

addEventListener("wanted", () => state.wanted.every((name) => data.asked.includes(name)) || wake());
follow();
