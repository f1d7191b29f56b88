// What the reader has chosen. Every part of the page is drawn from this alone, so no part forgets it or disagrees.

const PAGE = 100;

const state = {
  run: runs[0],
  measure: "norm",
  /** Of the step axis, in all plots and in the table. */
  range: EXTENT,
  /** Of the heat map's other axis, or null for all layers. */
  layers: null,
  /** The parameter whose experts are drawn. */
  owner: null,
  /** The finding that was last gone to. */
  stop: null,
  search: "",
  sort: null,
  descending: false,
  shown: PAGE,
  /** The names of the open rows. */
  open: new Set(),
  /** Set anew when the colour scheme or the page's width changes. */
  screen: null,
};

const views = [];
const changed = new Set();
let drawings = 0;

/** Have `draw` called whenever one of these keys of the state has changed. */
const follow = (keys, draw) => views.push({ keys, draw });

/** The body has the class `drawn` whenever all that was changed is on the screen. */
function change(patch) {
  Object.assign(state, patch);
  if (!changed.size) queueMicrotask(redraw);
  for (const key of Object.keys(patch)) changed.add(key);
  document.body.classList.remove("drawn");
}

async function redraw() {
  const due = views.filter(({ keys }) => keys.some((key) => changed.has(key)));
  changed.clear();
  drawings++;
  await Promise.all(due.map(({ draw }) => draw()));
  if (--drawings === 0) document.body.classList.add("drawn");
}

/** A range that reaches beyond the runs is moved back over them, and none is narrower than a step. */
function fitted([low, high]) {
  const width = Math.max(high - low, 1);
  if (!(width < EXTENT[1] - EXTENT[0])) return EXTENT;
  const start = Math.min(Math.max((low + high - width) / 2, EXTENT[0]), EXTENT[1] - width);
  return [start, start + width];
}

const rangeOf = (first, last) => fitted([Math.max(first - 0.5, EXTENT[0]), Math.min(last + 0.5, EXTENT[1])]);
const chosenSteps = () => [Math.ceil(state.range[0]), Math.floor(state.range[1])].map((step) => Math.max(step, 0));
const inRange = (step) => state.range[0] <= step && step <= state.range[1];
const showAll = () => change({ range: EXTENT, layers: null, stop: null });
