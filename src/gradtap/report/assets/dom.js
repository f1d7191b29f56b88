// Making and updating elements. Names are set as text, or go through `plain` on their way to Plotly.

const byId = (id) => document.getElementById(id);

function element(tag, parent, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  parent?.append(made);
  return made;
}

/** Text that has not changed is left alone, so that it stays selected. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** The map's value for the key, which is made on first use. */
function cached(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

/** Like replaceChildren, but what is in its place stays untouched. */
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Hides the section around a plot that no run has anything for. Returns `isShown`. */
function showSection(target, isShown) {
  target.closest("section").hidden = !isShown;
  return isShown;
}
