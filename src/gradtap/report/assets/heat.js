// The heat maps: layers by steps, and the experts of one parameter by steps. Their colours stand for powers of ten.

const MEASURES = {
  norm: { title: "Norm", table: "norm", note: "Each layer's gradient norm." },
  relative: { title: "Against its median", table: "norm", note: "Each layer's norm over its median in this run.", isRatio: true },
  update: { title: "Update ÷ weight", table: "update", note: "The update's norm over the weight's, for the layer's highest row." },
  surprise: {
    title: "Surprise", table: "surprise", isRatio: true,
    note: "The norm over what Adam's second moment expected, for the layer's highest row.",
  },
};

const powerOf = (value) => (value > 0 ? Math.log10(value) : null);
const unitOf = (run, measure, row) => (measure === "relative" ? run.layers.medians[row] ?? NaN : 1);

/** All runs and ranges share one scale, which reaches up to the highest value. */
function limitsOf(measure) {
  return (MEASURES[measure].limits ??= (() => {
    const all = runs.flatMap((run) => run.layers.names.flatMap((name, row) => {
      const norms = run.whole[MEASURES[measure].table]?.layers.curve(name).norms ?? [];
      return positive(norms.map((norm) => norm / unitOf(run, measure, row))).map(Math.log10);
    }));
    if (MEASURES[measure].isRatio || !all.length) return [-1, Math.max(most(all), 1)];
    return [quantile(all, 0.01) - 0.01, most(all) + 0.01]; // A few tiny norms would leave no contrast for the rest.
  })());
}

/** For a ratio, 1 has no colour, and 10 has a strong one however high the scale reaches. */
function colouring([zmin, zmax], isRatio) {
  const strong = Math.min(1, zmax / 2);
  const stops = [[zmin, "below"], [0, "usual"], [strong, "above"], [(strong + zmax) / 2, "far-above"], [zmax, "highest"]];
  const { tickvals, ticktext } = logTicks(zmin, zmax, 6);
  return {
    zmin, zmax,
    colorscale: isRatio ? stops.map(([power, name]) => [(power - zmin) / (zmax - zmin), colour(name)]) : "Viridis",
    colorbar: {
      thickness: 10, outlinewidth: 0, x: 1, xpad: 8, ypad: 4, tickvals: tickvals.map(Math.log10),
      ticktext: ticktext.map((text) => (isRatio ? `${text}×` : text)),
    },
  };
}

/**
 * `curves` has a line for each of the `labels`, and `z` the powers to colour them by. The rows are numbered, because
 * Plotly's category axes lose some names, such as __proto__.
 */
function heatMap(target, { labels, curves, z, words, edges, records, colours, rows = null, zoomable = false, shapes = [] }) {
  const isThinned = records > edges.length - 1;
  const half = isThinned ? 0.5 : least(edges.slice(1).map((edge, at) => edge - edges[at])) / 2;
  const x = edges.map((edge) => edge - half);
  const cells = { type: "heatmap", x, y: [...Array(labels.length + 1).keys()].map((at) => at - 0.5) };
  const said = (row, at) => {
    const { norms, broken } = curves[row];
    return [norms[at] === null ? "" : words(norms[at], z[row][at]), broken[at] ? "not finite" : ""].filter(Boolean).join(", also ");
  };
  const traces = [{
    ...cells, z, ...colours, hovertemplate: "%{text}<extra></extra>",
    text: curves.map(({ steps }, row) => steps.map((step, at) => `${labels[row]}<br>step ${step}: ${said(row, at) || "not recorded"}`)),
  }, {
    // A finite norm in the same span keeps its colour, so an overflow hides no spike.
    ...cells, z: curves.map(({ norms, broken }) => norms.map((norm, at) => (broken[at] && norm === null ? 1 : null))),
    colorscale: [[0, colour("nonfinite")], [1, colour("nonfinite")]], showscale: false, hoverinfo: "skip",
  }];
  const height = Math.min(Math.max(32 + 18 * labels.length, 130), 560);
  const range = rows && least(rows) < labels.length - 0.5 ? [...rows] : [labels.length - 0.5, -0.5];
  const visible = [...labels.keys()].filter((at) => least(range) <= at && at <= most(range));
  const tickvals = visible.filter((_, at) => at % Math.ceil((visible.length * 14) / (height - 32)) === 0);
  const ground = { type: "rect", layer: "below", x0: x[0], x1: x.at(-1), yref: "paper", y0: 0, y1: 1, fillcolor: colour("none"), line: { width: 0 } };
  return stepPlot(target, traces, {
    height, shapes: [ground, ...shapes], xaxis: { showgrid: false },
    yaxis: { range, tickvals, ticktext: tickvals.map((at) => labels[at]), showgrid: false, fixedrange: !zoomable },
  }, true);
}

function drawLayers() {
  const { run, measure } = state;
  const { table, note, isRatio } = MEASURES[measure];
  const stretch = run.stretch(state.range);
  const unknown = (name) => {
    const { steps } = stretch.norm.layers.curve(name);
    return { steps, norms: steps.map(() => null), broken: [] };
  };
  const curves = run.layers.names.map((name) => stretch[table]?.layers.curve(name) ?? unknown(name));
  byId("heat-note").textContent = stretch[table]
    ? `${note} Grey is zero or absent, and red is not finite.${stretch.note(stretch.norm.layers)}`
    : "This run was not watched with updates=True.";
  return heatMap(byId("heat"), {
    ...stretch, curves, labels: run.layers.names.map((name) => plain(shortened(name))), rows: state.layers, zoomable: true,
    z: curves.map(({ norms }, row) => norms.map((norm) => powerOf(norm / unitOf(run, measure, row)))),
    words: (norm, power) => figure(norm) + (measure === "relative" && power !== null ? `, ${times(10 ** power)} its median` : ""),
    colours: colouring(limitsOf(measure), isRatio),
  });
}

follow(["run", "measure", "range", "layers", "screen"], drawLayers);

/** The chosen parameter if this run has it, or else the first with a dead expert. */
function chosenOwner({ owners, dead }) {
  return [state.owner, dead[0]?.[0], owners[0][0]].find((name) => owners.some(([owner]) => owner === name));
}

function drawExperts() {
  const { experts, whole: { records } } = state.run;
  const [box, menu] = [byId("experts"), byId("owner")];
  box.hidden = menu.hidden = !experts;
  byId("experts-note").textContent = "This run has no experts in its log.";
  if (!experts) return null;
  const { owners, dead, edges } = experts;
  const owner = chosenOwner(experts);
  const dying = new Set(dead.map(([name]) => name));
  menu.replaceChildren(...owners.map(([name]) => new Option(dying.has(name) ? `${name} (${badges.expert})` : name, name, false, name === owner)));

  const namesOf = ([name, count]) => Array.from({ length: count }, (_, number) => `${name}[${number}]`);
  const peaks = (experts.peaks ??= new Peaks(experts.norms, indexOf(owners.flatMap(namesOf))));
  const curves = namesOf(owners.find(([name]) => name === owner)).map((name) => peaks.curve(name));
  const usual = curves[0].norms.map((_, at) => quantile(positive(curves.map(({ norms }) => norms[at])), 0.5));
  const z = curves.map(({ norms }) => norms.map((norm, at) => powerOf(norm / usual[at])));
  const shapes = dead.filter(([name]) => name === owner).slice(0, 200).map(([, number, first, last]) => (
    { type: "rect", x0: first - 0.5, x1: last + 0.5, y0: number - 0.5, y1: number + 0.5, fillcolor: colour("expert"), line: { color: colour("expert"), width: 1 } }));
  byId("experts-note").textContent = `Each expert's norm over the step's median. Grey is unrouted, and violet is dead.${state.run.whole.note(peaks)}`;
  return heatMap(box, {
    edges, records, curves, z, shapes, labels: curves.map((_, number) => `expert ${number}`),
    words: (norm, power) => figure(norm) + (power === null ? "" : `, ${times(10 ** power)} the median`),
    colours: colouring([-1, Math.max(most(z.flat()), 1)], true),
  });
}

if (runs.some((run) => run.experts)) {
  follow(["run", "owner", "range", "screen"], drawExperts);
  byId("owner").onchange = ({ target }) => change({ owner: target.value });
} else {
  byId("experts").closest("section").remove();
}
