// The experts that share one parameter: a curve for each, and a heat map that sets them against each other.

/** The chosen parameter if this run has it, or else the first with a dead expert. */
function chosenOwner({ owners, dead }) {
  return [state.owner, dead[0]?.[0], owners[0][0]].find((name) => owners.some(([owner]) => owner === name));
}

/** Thinning keeps the highest norms, so the steps of a death are put back as zeros. */
function withDeaths({ steps, norms }, deaths) {
  const alive = steps.map((step, at) => [step, norms[at]]).filter(([step]) => !deaths.some(({ first, last }) => first <= step && step <= last));
  const points = [...alive, ...deaths.flatMap(({ first, last }) => [[first, 0], [last, 0]])].sort((a, b) => a[0] - b[0]);
  return { steps: points.map(([step]) => step), norms: points.map(([, norm]) => norm) };
}

/** A logarithmic axis has no zero, so that gets a line of its own at the bottom. */
function drawExpertCurves(curves, deaths) {
  const lines = curves.map((curve, number) => {
    const own = deaths.filter((death) => death.number === number);
    const trace = line(state.run, withDeaths(curve, own));
    return {
      ...trace, name: `expert ${number}`, mode: "lines", customdata: trace.y, opacity: own.length ? 1 : 0.45,
      line: own.length ? { color: colour("expert"), width: 1.8 } : { ...trace.line, width: 1 },
      hovertemplate: "%{fullData.name}, step %{x}: %{customdata:.4g}<extra></extra>",
    };
  });
  const fit = logAxis(lines, 0.08);
  const { range: [low, high], tickvals = [], ticktext = [] } = fit.type === "log" ? fit : { range: [0, 1] };
  const zero = 10 ** (low - 0.15 * (high - low));
  const yaxis = { type: "log", range: [low - 0.35 * (high - low), high], tickvals: [zero, ...tickvals], ticktext: ["0", ...ticktext] };
  for (const trace of lines) trace.y = trace.y.map((norm) => (norm === 0 ? zero : norm));
  const died = [...new Set(deaths.map(({ first }) => first))];
  const labels = died.map((step) => deaths.filter(({ first }) => first === step).map(({ number }) => number))
    .map((numbers) => (numbers.length > 2 ? `${numbers.length} experts died` : `expert${numbers.length > 1 ? "s" : ""} ${numbers.join(" and ")} died`));
  const marks = {
    x: died, y: died.map(() => zero), name: badges.expert, text: labels, mode: "markers",
    marker: { symbol: "x", size: 9, color: colour("expert") }, hovertemplate: "step %{x}: %{text}<extra></extra>",
  };
  return markedPlot(byId("expert-curves"), [...lines, withLabels(marks, labels, "expert")], { height: 190, yaxis });
}

function drawExpertMap(curves, deaths) {
  const { experts: { edges }, whole: { records } } = state.run;
  const usual = curves[0].norms.map((_, at) => quantile(positive(curves.map(({ norms }) => norms[at])), 0.5));
  const z = curves.map(({ norms }) => norms.map((norm, at) => powerOf(norm / usual[at])));
  const shapes = deaths.slice(0, 200).map(({ number, first, last }) => (
    { type: "rect", x0: first - 0.5, x1: last + 0.5, y0: number - 0.5, y1: number + 0.5, fillcolor: colour("expert"), line: { color: colour("expert"), width: 1 } }));
  return heatMap(byId("experts"), {
    edges, records, curves, z, shapes, labels: curves.map((_, number) => `expert ${number}`), room: curves.length,
    words: (norm, power) => figure(norm) + (power === null ? "" : `, ${times(10 ** power)} the median`),
    colours: colouring([-1, Math.max(most(z.flat()), 1)], true),
  });
}

const ownerOptions = new Map();

function drawExperts() {
  const { experts } = state.run;
  if (!showSection(byId("experts"), runs.some((run) => run.experts))) return null;
  for (const id of ["experts", "expert-curves", "owner"]) byId(id).hidden = !experts;
  if (!experts) return setText(byId("experts-note"), "This run has no experts in its log.");
  const { owners, dead } = experts;
  const [owner, dying] = [chosenOwner(experts), new Set(dead.map(([name]) => name))];
  arrange(byId("owner"), owners.map(([name]) => {
    const option = cached(ownerOptions, name, () => new Option(name, name));
    setText(option, dying.has(name) ? `${name} (${badges.expert})` : name);
    return option;
  }));
  byId("owner").value = owner;

  const namesOf = ([name, count]) => Array.from({ length: count }, (_, number) => `${name}[${number}]`);
  const peaks = (experts.peaks ??= new Peaks(experts.norms, indexOf(owners.flatMap(namesOf))));
  const curves = namesOf(owners.find(([name]) => name === owner)).map((name) => peaks.curve(name));
  const deaths = dead.filter(([name]) => name === owner).map(([, number, first, last]) => ({ number, first, last }));
  setText(byId("experts-note"), `Each expert's norm, and below it that norm over the step's median. Grey is unrouted, and violet is dead.${state.run.whole.note(peaks)}`);
  return Promise.all([drawExpertCurves(curves, deaths), drawExpertMap(curves, deaths)]);
}

onChange(["run", "owner", "range", "screen"], drawExperts);
byId("owner").onchange = ({ target }) => change({ owner: target.value });
