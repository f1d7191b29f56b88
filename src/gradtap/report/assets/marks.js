// What is drawn over a curve to tell of findings: marks along the top, bands, and labels that keep clear of each other.

const eventsOf = (kind) => runs.flatMap((run) => run.events.filter((event) => event.kind === kind).map((event) => ({ ...event, run })));

/** What has no height, such as a norm that is not finite, is marked along the top. */
const STRIP = () => ({ overlaying: "y", range: [0, 1], visible: false, fixedrange: true });
const SYMBOLS = { nonfinite: ["x", 0.95], overflow: ["x", 0.95], skipped: ["triangle-down", 0.95], audit: ["diamond", 0.95] };

function strip(kind, steps, labels) {
  const [symbol, height] = SYMBOLS[kind];
  return {
    x: steps, y: steps.map(() => height), yaxis: "y2", name: badges[kind], text: labels, mode: "markers", showlegend: true,
    marker: { symbol, size: 9, color: colour(kind) }, hovertemplate: `step %{x}: ${badges[kind]}%{text}<extra></extra>`,
  };
}

/** The end of a strip's hover text. */
const hoverWords = (run, ...parts) => [...parts, runs.length > 1 && run.label].filter(Boolean).map((part) => `, ${plain(part)}`).join("");

/** Behind the steps of the chosen run's findings, so that the eye can go from one plot to the next. */
function bands() {
  const hasBand = ({ kind, first, last }) => kind === "nonfinite" || kind === "spike" || (kind === "skipped" && last > first);
  const events = state.run.events.filter((event) => hasBand(event) && event.last >= state.range[0] && event.first <= state.range[1]);
  return events.slice(0, 200).map(({ kind, first, last }) => ({
    type: "rect", layer: "below", x0: first - 0.5, x1: last + 0.5, yref: "paper", y0: 0, y1: 1,
    fillcolor: colour(kind), opacity: 0.14, line: { width: 1, color: colour(kind) },
  }));
}

const MARK_RADIUS = 8;
const MOST_LABELS = 5;

/**
 * Annotations for the traces' marks that have `labels`, in the order of the traces. A label goes on the side of its
 * mark where it covers no mark and no other label. If there is none, it loses its last parts, or is left to the hover.
 */
function annotations(target, traces, { height, margin = MARGIN, yaxis }) {
  const [width, tall] = [target.clientWidth - margin.l - margin.r, height - margin.t - margin.b];
  const share = (value, [low, high]) => (value - low) / (high - low);
  const marks = traces.filter(({ mode }) => mode === "markers").flatMap((trace) => trace.x.map((step, at) => {
    const up = trace.yaxis ? trace.y[at] : share(yaxis.type === "log" ? Math.log10(trace.y[at]) : trace.y[at], yaxis.range);
    return { step, up, x: share(step, state.range) * width, y: up * tall, text: trace.meta?.labels[at], ink: trace.meta?.ink };
  })).filter(({ step }) => inRange(step));
  const taken = marks.map(({ x, y }) => ({ left: x - MARK_RADIUS, right: x + MARK_RADIUS, y }));
  const isFree = ({ left, right, y }) => left >= 0 && right <= width + margin.r
    && taken.every((other) => right <= other.left || other.right <= left || Math.abs(y - other.y) >= 2 * MARK_RADIUS);
  const placed = [];
  for (const { step, up, x, y, text, ink } of marks.filter(({ text }) => text)) {
    const gap = MARK_RADIUS + 2;
    const parts = text.split(", ").map((part) => shortened(part, 160));
    const wordings = parts.map((_, cut) => parts.slice(0, parts.length - cut).join(", "));
    const place = wordings.flatMap((words) => [
      { words, y, left: x - gap - widthOf(words) - 4, right: x - gap, xanchor: "right", xshift: -gap },
      { words, y, left: x + gap, right: x + gap + widthOf(words) + 4, xanchor: "left", xshift: gap },
    ]).find(isFree);
    if (!place) continue;
    taken.push(place);
    const { words, xanchor, xshift } = place;
    placed.push({ x: step, y: up, yref: "paper", yanchor: "middle", xanchor, xshift, text: plain(words), showarrow: false, borderpad: 0, font: { color: colour(ink) } });
    if (placed.length === MOST_LABELS) break;
  }
  return placed;
}

const withLabels = (trace, labels, kind) => ({ ...trace, meta: { labels, ink: `${kind}-ink` } });

/** A plot over steps, with its strip and its labels. */
function markedPlot(target, traces, layout, tools) {
  const drawn = traces.filter((trace) => trace.x.length);
  return stepPlot(target, drawn, { ...layout, yaxis2: STRIP(), annotations: annotations(target, drawn, layout) }, tools);
}
