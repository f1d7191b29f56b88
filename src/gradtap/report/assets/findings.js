// The list of all runs' findings, the gravest first, and going to one of them.

function paintSwatch(node, run) {
  node.classList.add("swatch");
  node.style.setProperty("--swatch", `var(--${runVariable(run)})`);
}

/** By the message's key, and by kind. They outlast new data, and so does what the reader has opened. */
const [items, folds] = [new Map(), new Map()];

function newItem({ kind }) {
  const item = element("article", null, { className: "finding" });
  const [header, details] = [element("header", item), element("details", item, { name: "finding" })];
  element("span", header, { className: `badge ${kind}`, textContent: badges[kind] });
  element("b", header);
  element("small", header);
  element("button", header, { textContent: "Show" });
  element("summary", details);
  element("p", details);
  return item;
}

function itemOf(message) {
  const { kind, run, when = "", brief, text } = message;
  const item = cached(items, message.key, () => newItem(message));
  for (const [tag, words] of Object.entries({ b: when, small: run.label, summary: brief, p: text })) setText(item.querySelector(tag), words);
  paintSwatch(Object.assign(item.querySelector("small"), { hidden: runs.length < 2, title: run.label }), run);
  Object.assign(item.querySelector("button"), { hidden: !when, ariaLabel: `Show ${badges[kind]} at ${when}`, onclick: () => goTo(message) });
  return item;
}

function foldOf(kind, rest) {
  const fold = cached(folds, kind, () => element("details", null, { className: "folded" }));
  const summary = fold.firstElementChild ?? element("summary", fold);
  setText(summary, `${whole(rest.length)} more of this kind`);
  arrange(fold, [summary, ...rest]);
  return fold;
}

function drawFindings() {
  const keys = new Set(messages.map(({ key }) => key));
  for (const key of items.keys()) if (!keys.has(key)) items.delete(key);
  arrange(byId("messages"), [...new Set(messages.map(({ kind }) => kind))].flatMap((kind) => {
    const alike = messages.filter((message) => message.kind === kind).map(itemOf);
    return alike.length > unfolded ? [...alike.slice(0, unfolded), foldOf(kind, alike.slice(unfolded))] : alike;
  }));
  byId("facts").replaceChildren(...runs.map((run) => {
    const about = element("p", null, { textContent: run.label });
    paintSwatch(about, run);
    element("small", about, { textContent: run.facts.replaceAll(" ·", "\u00a0·") });
    return about;
  }));
  const hasFindings = messages.some(({ when }) => when);
  byId("previous").parentElement.hidden = !hasFindings;
  document.body.classList.toggle("with-findings", hasFindings);
}

onChange(["screen"], drawFindings);
onChange(["finding"], () => {
  const { finding } = state;
  for (const [key, item] of items) item.ariaCurrent = String(key === finding?.key);
  setText(byId("current"), finding ? `${badges[finding.kind]}, ${finding.when}: ${finding.brief}` : "The arrows go from one finding to the next.");
});

/** Opens its full text, and scrolls the list to it, but not the page. */
function unfold(finding) {
  const [item, list] = [items.get(finding.key), byId("findings")];
  for (const details of [item.closest(".folded"), item.querySelector("details")]) if (details) details.open = true;
  const [inner, outer] = [item.getBoundingClientRect(), list.getBoundingClientRect()];
  list.scrollTop += Math.min(inner.top - outer.top, Math.max(inner.bottom - outer.bottom, 0));
}

/** What no curve shows is looked for in the table, by its badge. */
const searchFor = (finding) => (["absent", "zero"].includes(finding?.kind) ? badges[finding.kind] : "");

/** For a spike, the heat maps and the table turn to what rose most. */
function goTo(finding) {
  const search = searchFor(finding) || (state.search === searchFor(state.finding) ? "" : state.search);
  unfold(finding);
  change({ finding, search, run: finding.run, range: rangeOf(...finding.view), layers: null });
  if (finding.kind === "spike") change({ sort: "rise", descending: true, relative: true, measure: state.measure === "norm" ? "relative" : state.measure });
  if (finding.owner) change({ owner: finding.owner });
  if (searchFor(finding)) reveal(table.closest("section"), "start");
  else if (finding.owner) reveal(byId("experts").closest("section"), "start");
  else reveal(byId("overview").querySelector("section:not([hidden])"), "start");
}

/** In the order of their steps, among the chosen run's findings, or among all if it has none. */
function goOn(direction) {
  const all = messages.filter(({ when }) => when).sort((a, b) => a.step - b.step);
  const own = all.filter(({ run }) => run === state.run);
  const some = own.length ? own : all;
  const at = some.indexOf(state.finding);
  if (some.length) goTo(some.at(at < 0 ? Math.min(direction, 0) : (at + direction) % some.length));
}

byId("previous").onclick = () => goOn(-1);
byId("next").onclick = () => goOn(1);
