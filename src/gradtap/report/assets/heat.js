// The heat maps of gradients and of activations, by layer and step. Their colours stand for powers of ten.

const MEASURES = {
  norm: { title: "Norm", table: "norm", note: "Each layer's gradient norm." },
  relative: { title: "Against its median", table: "norm", note: "Each layer's norm over its median in this run.", isRatio: true },
  update: { title: "Update ÷ weight", table: "update", note: "The update's norm over the weight's, for the layer's highest row." },
  surprise: {
    title: "Surprise", table: "surprise", isRatio: true,
    note: "The norm over what Adam's second moment expected, for the layer's highest row.",
  },
};
const ACTIVATIONS = {
  rms: { title: "RMS", note: "The root mean square of each module's output" },
  max: { title: "Largest", note: "The largest magnitude in each module's output" },
  grad_rms: { title: "Gradient", note: "The root mean square of the gradient of each module's output" },
};

const hasRatio = (ratio) => runs.some((run) => run.whole[ratio]);
const measures = () => Object.keys(MEASURES).filter((key) => hasRatio(MEASURES[key].table));
const powerOf = (value) => (value > 0 ? Math.log10(value) : null);

/** By the list of runs, which new data replaces, and then by the map's key. */
const knownLimits = new WeakMap();

/** All runs and ranges share one scale, which reaches up to the highest value. */
function limitsOf({ key, namesOf, peaksOf, mediansOf, isRatio }) {
  return cached(cached(knownLimits, runs, () => new Map()), key, () => {
    const all = runs.flatMap((run) => namesOf(run).flatMap((name, row) => {
      const norms = peaksOf(run.whole)?.curve(name).norms ?? [];
      return positive(norms.map((norm) => norm / (mediansOf ? mediansOf(run)[row] ?? NaN : 1))).map(Math.log10);
    }));
    if (isRatio || !all.length) return [-1, Math.max(most(all), 1)];
    return [quantile(all, 0.01) - 0.01, most(all) + 0.01]; // A few tiny norms would leave no contrast for the rest.
  });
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
      thickness: 10, outlinewidth: 0, x: 1, xpad: 4, ypad: 4, tickvals: tickvals.map(Math.log10),
      ticktext: ticktext.map((text) => (isRatio ? `${text}×` : text)),
    },
  };
}

/** Columns narrower than a pixel are joined, and the highest stands for them. The screen would drop any of them. */
function joinedToPixels(target, { curves, z, edges }) {
  const pixels = ((target.clientWidth - MARGIN.l - MARGIN.r) * (edges.at(-1) - edges[0])) / (state.range[1] - state.range[0]);
  const each = Math.ceil((edges.length - 1) / Math.max(pixels, 1));
  if (each === 1) return { curves, z, edges };
  const starts = [...edges.keys()].slice(0, -1).filter((at) => at % each === 0);
  const highest = z.map((powers) => starts.map((start) => {
    const some = powers.slice(start, start + each).map((power) => power ?? -Infinity);
    return start + some.indexOf(most(some));
  }));
  return {
    edges: [...starts.map((at) => edges[at]), edges.at(-1)],
    z: highest.map((columns, row) => columns.map((at) => z[row][at])),
    curves: curves.map(({ norms, steps, broken }, row) => ({
      norms: highest[row].map((at) => norms[at]), steps: highest[row].map((at) => steps[at]),
      broken: starts.map((start) => broken.slice(start, start + each).includes(true)),
    })),
  };
}

/**
 * `curves` has a line for each of the `labels`, and `z` the powers to colour them by. The rows are numbered, because
 * Plotly's category axes lose some names, such as __proto__. The height has `room` for so many rows.
 */
function heatMap(target, { labels, words, records, colours, rows = null, zoomable = false, shapes = [], marks = [], room, ...columns }) {
  const { curves, z, edges } = joinedToPixels(target, columns);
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
    text: curves.map(({ steps }, row) => steps.map((step, at) => `${plain(labels[row])}<br>step ${step}: ${said(row, at) || "not recorded"}`)),
  }, {
    // A finite norm in the same span keeps its colour, so an overflow hides no spike.
    ...cells, z: curves.map(({ norms, broken }) => norms.map((norm, at) => (broken[at] && norm === null ? 1 : null))),
    colorscale: [[0, colour("nonfinite")], [1, colour("nonfinite")]], showscale: false, hoverinfo: "skip",
  }, ...marks];
  const height = Math.min(Math.max(32 + 18 * room, 130), 560);
  const range = rows && least(rows) < labels.length - 0.5 ? [...rows] : [Math.max(labels.length, 1) - 0.5, -0.5];
  const visible = [...labels.keys()].filter((at) => least(range) <= at && at <= most(range));
  const tickvals = visible.filter((_, at) => at % Math.ceil((visible.length * 14) / (height - 32)) === 0);
  const ground = { type: "rect", layer: "below", x0: x[0], x1: x.at(-1), yref: "paper", y0: 0, y1: 1, fillcolor: colour("none"), line: { width: 0 } };
  // A cell reaches to the next record, and so across the steps that the log lacks.
  const holes = state.run.holes.map(([first, last]) => ({ ...ground, layer: "above", x0: first - 1 + half, x1: last + 1 - half }));
  return stepPlot(target, traces, {
    height, shapes: [ground, ...holes, ...shapes], xaxis: { showgrid: false },
    yaxis: { range, tickvals, ticktext: tickvals.map((at) => plain(shortened(labels[at], MARGIN.l - 12))), showgrid: false, fixedrange: !zoomable },
  }, true);
}

/** Dots where NaNs and spikes began: in the innermost of the named modules that holds their origin. */
function originDots(names) {
  const origins = state.run.events.filter(({ kind, origin }) => origin && kind !== "overflow").flatMap((event) => {
    const holding = names.filter((name) => `${event.origin}.`.startsWith(`${name}.`)).sort((a, b) => b.length - a.length);
    return holding.length ? [{ ...event, row: names.indexOf(holding[0]) }] : [];
  });
  return origins.length ? [{
    x: origins.map(({ first }) => first), y: origins.map(({ row }) => row), text: origins.map(({ words }) => plain(words)),
    name: "origin", mode: "markers", hovertemplate: "step %{x}: from %{text}<extra></extra>",
    marker: { size: 9, color: "white", line: { width: 2, color: "black" } },
  }] : [];
}

/** `map` says where a run has its names, its values, and the medians to divide them by if there are any. */
function drawMap(target, map, options) {
  const { run } = state;
  const stretch = run.stretch(state.range);
  const [names, peaks, medians] = [map.namesOf(run), map.peaksOf(stretch), map.mediansOf?.(run)];
  const steps = stretch.edges.slice(0, -1);
  const curves = names.map((name) => peaks?.curve(name) ?? { steps, norms: steps.map(() => null), broken: [] });
  const marks = originDots(names);
  const key = `Grey is zero, absent or not recorded, and red is not finite.${marks.length ? " A white dot is the origin of a NaN or a spike." : ""}`;
  setText(byId(`${target.id}-note`), peaks ? `${map.note} ${key}${stretch.note(peaks)}` : `This run was not watched with ${map.option}=True.`);
  return heatMap(target, {
    ...stretch, ...options, curves, marks, labels: names, room: most(runs.map((each) => map.namesOf(each).length)),
    z: curves.map(({ norms }, row) => norms.map((norm) => powerOf(norm / (medians ? medians[row] ?? NaN : 1)))),
    words: (norm, power) => figure(norm) + (medians && power !== null ? `, ${times(10 ** power)} its median` : ""),
    colours: colouring(limitsOf(map), map.isRatio),
  });
}

onChange(["run", "measure", "range", "layers", "screen"], () => {
  const { measure } = state;
  const { table, note, isRatio } = MEASURES[measure];
  return drawMap(byId("heat"), {
    key: measure, note, isRatio, option: "updates", namesOf: (run) => run.layers.names, peaksOf: (stretch) => stretch[table]?.layers,
    mediansOf: measure === "relative" ? (run) => run.layers.medians : null,
  }, { rows: state.layers, zoomable: true });
});

onChange(["run", "activation", "relative", "range", "screen"], () => {
  const { activation, relative } = state;
  return showSection(byId("activations"), runs.some((run) => run.modules.names.length)) && drawMap(byId("activations"), {
    key: `${activation} ${relative}`, note: `${ACTIVATIONS[activation].note}${relative ? ", over its median in this run" : ""}.`,
    isRatio: relative, option: "activations", namesOf: (run) => run.modules.names, peaksOf: (stretch) => stretch.activations[activation],
    mediansOf: relative ? (run) => run.modules.medians[activation] : null,
  });
});
