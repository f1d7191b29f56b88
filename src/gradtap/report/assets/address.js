// The address holds the whole view, so a reload keeps it and a link passes it on.

/** What is missing from the address, or makes no sense in it, is as the page first opens: on the gravest finding's run. */
function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const among = (key, values) => values.find((value) => value === given.get(key));
  const pair = (key, limit) => {
    const [first, last] = /^(\d{1,10})-(\d{1,10})$/.exec(given.get(key))?.slice(1).map(Number) ?? [];
    return first <= last && first <= limit ? [first, last] : null;
  };
  const run = runs.find(({ label }) => label === given.get("run")) ?? messages[0].run;
  const [steps, layers] = [pair("steps", extent[1]), pair("layers", run.layers.names.length - 1)];
  const sorted = COLUMNS.find(({ key, isShown }) => key && isShown?.() !== false && among("sort", [key, `-${key}`]));
  return {
    run,
    range: steps && steps[1] >= extent[0] ? rangeOf(...steps) : extent,
    layers: layers && [Math.min(layers[1], run.layers.names.length - 1) + 0.5, layers[0] - 0.5],
    measure: among("measure", measures()) ?? "norm",
    activation: among("activation", Object.keys(ACTIVATIONS)) ?? "rms",
    relative: given.get("against") === "median",
    figure: among("figure", figureNames()) ?? null,
    owner: among("experts", runs.flatMap(({ experts }) => experts?.owners.map(([name]) => name) ?? [])) ?? null,
    search: given.get("search") ?? "",
    sort: sorted?.key ?? null,
    descending: Boolean(sorted) && given.get("sort").startsWith("-"),
    open: new Set(given.getAll("open").filter((name) => runs.some(({ rows }) => rows.index.has(name)))),
    finding: null,
  };
}

function toAddress() {
  const { run, range, layers, measure, activation, relative, figure, owner, search, sort, descending, open } = state;
  const given = Object.entries({
    run: runs.length > 1 && run.label,
    steps: range !== extent && chosenSteps().join("-"),
    layers: layers && [Math.ceil(least(layers)), Math.floor(most(layers))].map((at) => Math.max(at, 0)).join("-"),
    measure: measure !== "norm" && measure,
    activation: activation !== "rms" && activation,
    against: relative && runs.some(({ modules }) => modules.names.length) && "median",
    figure,
    experts: owner,
    search,
    sort: sort && `${descending ? "-" : ""}${sort}`,
  }).filter(([, value]) => value);
  const fragment = new URLSearchParams([...given, ...[...open].map((name) => ["open", name])]);
  try {
    history.replaceState(null, "", `${location.href.split("#")[0]}#${fragment}`.replace(/#$/, ""));
  } catch (error) {
    // A page in a sandboxed frame, as in a notebook, may not change its address.
    if (error.name !== "SecurityError") throw error;
  }
}

onChange(Object.keys(state), toAddress);
onhashchange = () => state.run && change(fromAddress());
