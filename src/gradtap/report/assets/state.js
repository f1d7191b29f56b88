// What the reader has chosen. Every part of the page is drawn from this alone, so no part forgets it or disagrees.

const PAGE = 100;

const state = {
  run: null,
  measure: "norm",
  activation: "rms",
  /** Whether activations are set against their medians. */
  relative: false,
  /** The name of the script's figure that is drawn. */
  figure: null,
  /** Of the step axis, in all plots and in the table. */
  range: null,
  /** Of the heat map's other axis, or null for all layers. */
  layers: null,
  /** The parameter whose experts are drawn. */
  owner: null,
  /** The message that was last gone to. */
  finding: null,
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

/** Have `draw` called whenever one of these keys of the state has changed. New data changes all of them. */
const onChange = (keys, draw) => views.push({ keys, draw });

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
  await Promise.all(keepingPlace(() => due.map(({ draw }) => draw())));
  if (--drawings === 0) document.body.classList.add("drawn");
}

/**
 * What is at the top of the window stays there, and the focus stays too. A row counts by its position, since the
 * browser's own anchoring would follow it through a sort. Each `draw` must set its heights before it returns.
 */
function keepingPlace(draw) {
  const parts = () => [...document.querySelectorAll("section, tbody .row")];
  const topOf = (part) => part.getBoundingClientRect().top;
  const [before, focused, { style }] = [parts(), document.activeElement, document.body];
  const edge = byId("toolbar").offsetHeight + 4; // with the margin that `reveal` leaves
  const at = scrollY ? before.findLastIndex((part) => part.offsetHeight && topOf(part) <= edge) : -1;
  const was = before[at] && topOf(before[at]);
  style.minHeight = `${Math.ceil(scrollY) + innerHeight}px`; // Or a page that gets shorter would pull the reader up.
  const result = draw();
  const anchor = parts()[at];
  if (anchor?.offsetHeight) scrollBy(0, topOf(anchor) - was);
  if (document.activeElement === document.body) focused.focus({ preventScroll: true });
  return result;
}

/** Scrolls no further than it takes, once what was changed has been drawn. */
const reveal = (target, block = "nearest") => queueMicrotask(() => target.scrollIntoView({ block }));

/** A range that reaches beyond the runs is moved back over them, and none is narrower than a step. */
function fitted([low, high]) {
  const width = Math.max(high - low, 1);
  if (!(width < extent[1] - extent[0])) return extent;
  const start = Math.min(Math.max((low + high - width) / 2, extent[0]), extent[1] - width);
  return [start, start + width];
}

const rangeOf = (first, last) => fitted([Math.max(first - 0.5, extent[0]), Math.min(last + 0.5, extent[1])]);
const chosenSteps = () => [Math.ceil(state.range[0]), Math.floor(state.range[1])].map((step) => Math.max(step, 0));
const inRange = (step) => state.range[0] <= step && step <= state.range[1];
const showAll = () => change({ range: extent, layers: null, finding: null });
