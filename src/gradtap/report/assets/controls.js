// The toolbar, the choices beside the plots, and the keys. Each control is made once, so that none loses the focus.

/** `options` gives the labels and their values, which new data may change. */
function offer(box, key, options, chosen = () => state[key]) {
  const buttons = new Map();
  onChange([key], () => arrange(box, options().map(([label, value]) => {
    const button = cached(buttons, label, () => element("button", null, { textContent: label }));
    if (key === "run") paintSwatch(button, value);
    return Object.assign(button, { onclick: () => change({ [key]: value }), ariaPressed: String(value === chosen()) });
  })));
}

offer(byId("runs"), "run", () => (runs.length > 1 ? runs.map((run) => [run.label, run]) : []));
offer(byId("measures"), "measure", () => measures().map((key) => [MEASURES[key].title, key]));
offer(byId("activation"), "activation", () => Object.entries(ACTIVATIONS).map(([key, { title }]) => [title, key]));
offer(byId("figure"), "figure", () => figureNames().map((name) => [name, name]), chosenFigure);
byId("relative").onchange = ({ target }) => change({ relative: target.checked });
onChange(["relative"], () => (byId("relative").checked = state.relative));

onChange(["screen"], () => {
  const title = runs.map(({ label }) => label).join(", ");
  document.title = `Gradients: ${title}`;
  setText(document.querySelector("h1"), runs.length > 1 ? "Gradients" : `Gradients of ${title}`);
});

// The range of steps

const fields = [byId("first"), byId("last")];
/** The field in which a step has been typed and not yet entered. New data must not overwrite it. */
let typedIn = null;

/** An empty field means the end of the runs. One that is set beyond the other takes the other's limit away. */
function takeFields({ target }) {
  typedIn = null;
  let [first, last] = fields.map((field, at) => (field.value === "" ? extent[at] : Math.round(field.valueAsNumber)));
  if (first > last) [first, last] = target === fields[0] ? [first, extent[1]] : [extent[0], last];
  change({ range: rangeOf(first, last) });
}

function zoom(factor) {
  const [[low, high], step] = [state.range, state.finding?.step];
  const centre = inRange(step) ? step : (low + high) / 2;
  const half = Math.max(((high - low) * factor) / 2, 1.5);
  change({ range: fitted([centre - half, centre + half]) });
}

function pan(share) {
  const [low, high] = state.range;
  change({ range: fitted([low + (high - low) * share, high + (high - low) * share]) });
}

for (const field of fields) Object.assign(field, { onchange: takeFields, oninput: () => (typedIn = field), onblur: () => (typedIn = null) });
byId("all").onclick = showAll;
onChange(["range"], () => chosenSteps().forEach((step, at) => {
  if (fields[at] !== typedIn && fields[at].value !== String(step)) fields[at].value = step;
}));

// Keys

const after = (items, item) => items[(items.indexOf(item) + 1) % items.length];

function typeIn(field) {
  field.focus({ preventScroll: true });
  field.select();
}

function nextMeasure() {
  change({ measure: after(measures(), state.measure) });
  reveal(byId("heat").closest("section"));
}

/** The rows that are found need room too. */
function startSearch() {
  const { top } = byId("search").getBoundingClientRect();
  if (top < byId("toolbar").offsetHeight || top > innerHeight / 2) reveal(table.closest("section"), "start");
  typeIn(byId("search"));
}

const KEYS = new Map(Object.entries({
  n: () => goOn(1),
  p: () => goOn(-1),
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  "[": () => pan(-0.5),
  "]": () => pan(0.5),
  0: showAll,
  s: () => typeIn(fields[0]),
  r: () => change({ run: after(runs, state.run) }),
  m: nextMeasure,
  "/": startSearch,
  "?": () => byId("keys").togglePopover(),
}));

document.onkeydown = (event) => {
  if (!state.run) return;
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
  if (event.key === "Escape" && !byId("keys").matches(":popover-open")) {
    if (isTyping) event.target.blur();
    if (state.search && (!isTyping || event.target.id === "search")) change({ search: "" });
  }
  // Many keyboards need AltGr for a bracket, which Windows reports as Ctrl and Alt.
  const isCommand = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (isTyping || isCommand || !KEYS.has(event.key)) return;
  event.preventDefault();
  KEYS.get(event.key)();
};

// The screen. Plotly's own resizing forgets the heights of the plots, and those that are hidden.

let [drawnWidth, resizing] = [null, null];
onChange(["screen"], () => (drawnWidth = byId("total").clientWidth));
new ResizeObserver(() => {
  clearTimeout(resizing);
  resizing = setTimeout(() => state.run && drawnWidth !== byId("total").clientWidth && change({ screen: {} }), 100);
}).observe(byId("total"));
new ResizeObserver(([{ target }]) => document.body.style.setProperty("--toolbar", `${target.offsetHeight}px`)).observe(byId("toolbar"));
matchMedia("(prefers-color-scheme: dark)").onchange = () => state.run && change({ screen: {} });
