// The toolbar, the keys and the address. Each control is made once, so that none loses the focus.

function offer(box, key, options) {
  const buttons = options.map(([label, value]) => element("button", box, { textContent: label, onclick: () => change({ [key]: value }) }));
  follow([key], () => buttons.forEach((button, at) => (button.ariaPressed = String(state[key] === options[at][1]))));
  return buttons;
}

function swatch(run) {
  const dot = element("i", null, { className: "swatch" });
  dot.style.background = `var(--${runVariable(run)})`;
  return dot;
}

const measures = Object.keys(MEASURES).filter((key) => runs.some((run) => run.whole[MEASURES[key].table]));
offer(byId("heat-scale"), "measure", measures.map((key) => [MEASURES[key].title, key]));
offer(document.querySelector(".runs"), "run", runs.length > 1 ? runs.map((run) => [run.label, run]) : [])
  .forEach((button, at) => button.prepend(swatch(runs[at])));
document.querySelectorAll("article .swatch").forEach((dot, at) => dot.replaceWith(swatch(runs[at])));

// The range of steps

const fields = [byId("first"), byId("last")];

/** An empty field means the end of the runs. One that is set beyond the other takes the other's limit away. */
function takeFields({ target }) {
  let [first, last] = fields.map((field, at) => (field.value === "" ? EXTENT[at] : Math.round(field.valueAsNumber)));
  if (first > last) [first, last] = target === fields[0] ? [first, EXTENT[1]] : [EXTENT[0], last];
  change({ range: rangeOf(first, last) });
}

function zoom(factor) {
  const [[low, high], step] = [state.range, state.stop?.step];
  const centre = inRange(step) ? step : (low + high) / 2;
  const half = Math.max(((high - low) * factor) / 2, 1.5);
  change({ range: fitted([centre - half, centre + half]) });
}

function pan(share) {
  const [low, high] = state.range;
  change({ range: fitted([low + (high - low) * share, high + (high - low) * share]) });
}

for (const field of fields) field.onchange = takeFields;
byId("all").onclick = showAll;
follow(["range"], () => chosenSteps().forEach((step, at) => (fields[at].value = step)));

// Going to a finding

/** In the order of their steps. */
const stops = [...document.querySelectorAll("[data-stop]")].map((button) => {
  const stop = { ...JSON.parse(button.dataset.stop), run: runs[button.closest("article").dataset.run], said: button.parentElement };
  button.onclick = () => goTo(stop);
  return stop;
}).sort((a, b) => a.step - b.step);

/** For a spike, the heat map and the table turn to what rose most. */
function goTo(stop) {
  const [isSpike, isInSight] = [stop.kind === "spike", byId("toolbar").getBoundingClientRect().top < 1];
  change({ stop, run: stop.run, range: rangeOf(...stop.view), layers: null });
  if (isSpike) change({ sort: "rise", descending: true, measure: state.measure === "norm" ? "relative" : state.measure });
  if (stop.owner) change({ owner: stop.owner });
  const section = byId(stop.owner ? "experts" : "total").closest("section");
  if (stop.owner || !isInSight) queueMicrotask(() => section.scrollIntoView());
}

/** Among the chosen run's findings, or among all if it has none. */
function goOn(direction) {
  const own = stops.filter(({ run }) => run === state.run);
  const some = own.length ? own : stops;
  const at = some.indexOf(state.stop);
  if (some.length) goTo(some.at(at < 0 ? Math.min(direction, 0) : (at + direction) % some.length));
}

byId("previous").onclick = () => goOn(-1);
byId("next").onclick = () => goOn(1);
byId("previous").parentElement.hidden = !stops.length;
follow(["stop", "run", "screen"], () => {
  const { stop, run } = state;
  const parts = stop?.run === run ? stop.said.querySelectorAll(":scope > span") : [];
  byId("current").replaceChildren(...[...parts].map((part) => part.cloneNode(true)));
  document.documentElement.style.scrollPaddingTop = `${byId("toolbar").offsetHeight + 8}px`;
});

// Keys

const after = (items, item) => items[(items.indexOf(item) + 1) % items.length];
const KEYS = new Map(Object.entries({
  n: () => goOn(1),
  p: () => goOn(-1),
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  "[": () => pan(-0.5),
  "]": () => pan(0.5),
  0: showAll,
  s: () => fields[0].select(),
  r: () => change({ run: after(runs, state.run) }),
  m: () => change({ measure: after(measures, state.measure) }),
  "/": () => byId("search").select(),
  "?": () => byId("keys").togglePopover(),
}));

document.onkeydown = (event) => {
  const isTyping = event.target.matches("input, select");
  if (isTyping && event.key === "Escape") return event.target.blur();
  // Many keyboards need AltGr for a bracket, which Windows reports as Ctrl and Alt.
  const isCommand = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (isTyping || isCommand || !KEYS.has(event.key)) return;
  event.preventDefault();
  KEYS.get(event.key)();
};

// The address holds the run, the steps and the measure, so a reload keeps them and a link passes them on.

function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const [, first, last] = /^(\d+)-(\d+)$/.exec(given.get("steps")) ?? [];
  return {
    run: runs.find(({ label }) => label === given.get("run")) ?? runs[0],
    range: first ? rangeOf(+first, +last) : EXTENT,
    measure: measures.find((key) => key === given.get("measure")) ?? "norm",
  };
}

follow(["run", "range", "measure"], () => {
  const { run, range, measure } = state;
  const given = [run.at > 0 && ["run", run.label], range !== EXTENT && ["steps", chosenSteps().join("-")], measure !== "norm" && ["measure", measure]];
  try {
    history.replaceState(null, "", `${location.href.split("#")[0]}#${new URLSearchParams(given.filter(Boolean))}`.replace(/#$/, ""));
  } catch {
    // A page in a sandboxed frame, as in a notebook, may not change its address.
  }
});

onhashchange = () => change(fromAddress());

// The screen. Plotly's own resizing forgets the heights of the plots, and those that are hidden.

let [drawnWidth, resizing] = [byId("total").clientWidth, null];
new ResizeObserver(() => {
  clearTimeout(resizing);
  resizing = setTimeout(() => {
    if (drawnWidth !== byId("total").clientWidth) change({ screen: (drawnWidth = byId("total").clientWidth) });
  }, 100);
}).observe(byId("findings"));
matchMedia("(prefers-color-scheme: dark)").onchange = (screen) => change({ screen });

change({ ...state, ...fromAddress() });
