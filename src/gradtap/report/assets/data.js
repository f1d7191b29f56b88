// Reads what page.py and summary.py have written.

const positive = (values) => values.filter((value) => value > 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const quantile = (values, share) => Float64Array.from(values).sort()[Math.round((values.length - 1) * share)];
const whole = new Intl.NumberFormat("en").format;
const figure = (value) => (value === 0 ? "0" : value < 1e-3 || value >= 999.5 ? value.toExponential(2) : value.toPrecision(3));
const times = (value) => `${value >= 1e5 ? value.toExponential(0) : whole(+value.toPrecision(value < 10 ? 2 : 3))}×`;

/** The position of the first item that is not below `value`. */
function firstFrom(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

function decode(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes.buffer;
}

const indexOf = (names) => new Map(names.map((name, at) => [name, at]));

/** The reading side of thinning.thin. `index` gives each name its line of the table. */
class Peaks {
  constructor({ spans, values, marks }, index) {
    Object.assign(this, { spans, index, values: new Float32Array(decode(values)), marks: new Uint32Array(decode(marks)) });
  }

  /** For each span: its highest norm or null, that norm's step, and whether the span has one that is not finite. */
  curve(name, from = 0, to = this.spans) {
    const [at, curve] = [this.index.get(name), { norms: [], steps: [], broken: [] }];
    for (let cell = at * this.spans + from; cell < at * this.spans + to; cell++) {
      curve.norms.push(this.values[cell] < 0 ? null : this.values[cell]);
      curve.steps.push(this.marks[cell] >>> 1);
      curve.broken.push((this.marks[cell] & 1) === 1);
    }
    return curve;
  }
}

const RATIOS = ["update", "surprise"];

/** A stretch of a run: all of it, thinned if it is long, or every step around one finding. */
class Stretch {
  constructor(data, indexes) {
    const tables = ({ rows, layers }) => ({ rows: new Peaks(rows, indexes.rows), layers: new Peaks(layers, indexes.layers) });
    Object.assign(this, { records: data.records, edges: data.edges, total: new Peaks(data.total, indexes.total), norm: tables(data) });
    for (const ratio of RATIOS) this[ratio] = data[ratio] && tables(data[ratio]);
    this.activations = Object.fromEntries(Object.entries(data.activations).map(([key, table]) => [key, new Peaks(table, indexes.modules)]));
    this.signals = data.signals;
  }

  /** The first span that reaches into the range, and the one after the last. */
  spansIn([low, high]) {
    const isThinned = this.records >= this.edges.length;
    const from = isThinned ? firstFrom(this.edges, Math.ceil(low) + 0.5) - 1 : firstFrom(this.edges, low);
    const to = firstFrom(this.edges, Math.floor(high) + 0.5);
    return [Math.max(from, 0), Math.min(to, this.edges.length - 1)];
  }

  note(peaks) {
    const each = Math.ceil(this.records / peaks.spans);
    return each > 1 ? ` Each point is the highest of up to ${each} recorded steps.` : "";
  }
}

class Run {
  constructor(data, at) {
    const { label, key = label, facts, experts, events, holes, flags, latest, latestStep } = data;
    Object.assign(this, { at, label, key, facts, experts, events, holes, flags, latest, latestStep });
    for (const table of ["total", "rows", "layers", "modules"]) {
      this[table] = { names: data[table].names, medians: data[table].medians, index: indexOf(data[table].names) };
    }
    const indexes = { total: this.total.index, rows: this.rows.index, layers: this.layers.index, modules: this.modules.index };
    this.whole = new Stretch(data, indexes);
    this.closeUps = data.closeUps.map((closeUp) => new Stretch(closeUp, indexes));
  }

  /** The finest stretch that covers the range. */
  stretch([low, high]) {
    const [first, end] = [Math.max(Math.ceil(low), this.whole.edges[0]), Math.min(Math.floor(high) + 1, this.whole.edges.at(-1))];
    return this.closeUps.find(({ edges }) => first < end && edges[0] <= first && end <= edges.at(-1)) ?? this.whole;
  }
}

/** All of these are set anew when a job that is followed has gone on. `extent` is the range that shows all runs. */
let badges, unfolded, runs, messages, extent;

function readData(data) {
  ({ badges, unfolded } = data);
  runs = data.runs.map((run, at) => new Run(run, at));
  extent = [least(runs.map((run) => run.whole.edges[0])) - 0.5, most(runs.map((run) => run.whole.edges.at(-1))) - 0.5];
  const counts = new Map();
  messages = data.messages.map((message) => {
    const run = runs[message.run];
    const alike = JSON.stringify([run.key, message.kind, message.step]);
    counts.set(alike, (counts.get(alike) ?? 0) + 1);
    return { ...message, run, key: `${alike}${counts.get(alike)}` };
  });
}
