// The list of runs is all text, so there is nothing to draw and no history to ask for.
const state = { wanted: [] };
const show = () => {};
