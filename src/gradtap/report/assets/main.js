// Shows the data that came with the page, and under --follow asks the server for more.

const POLL_MS = 1000;

/** The view that the reader has, in the terms of the new data. One that showed all steps goes on doing so. */
function carriedOver(wasWhole) {
  return {
    run: runs.find(({ key }) => key === state.run.key) ?? messages[0].run,
    range: wasWhole ? extent : fitted(state.range),
    measure: measures().includes(state.measure) ? state.measure : "norm",
    finding: messages.find(({ key }) => key === state.finding?.key) ?? null,
  };
}

/** While the logs hold no steps, as when one is being replaced, the page keeps what it has. */
function show(data) {
  if (!data.runs.length) return;
  const wasWhole = state.range === extent;
  readData(data);
  document.body.classList.remove("waiting");
  change({ ...state, ...(state.run ? carriedOver(wasWhole) : fromAddress()) });
}

/** To redraw a plot would end a drag in it. */
let isDragging = false;
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) addEventListener(type, ({ buttons }) => (isDragging = buttons > 0), true);

/** The newer data and its version, nothing if there is none, or null if the server is gone. */
async function ask(version) {
  try {
    const response = await fetch(`data?after=${version}`);
    return response.status === 204 ? {} : response.ok ? await response.json() : null;
  } catch (error) {
    if (error instanceof TypeError) return null; // That is how fetch tells of a lost connection.
    throw error;
  }
}

async function followJob(version, notices) {
  for (let answer = {}; ; ) {
    if (answer?.data && !isDragging) {
      [version, notices] = [answer.version, answer.data.notices];
      show(answer.data);
    }
    const lines = answer ? ["Following: new steps appear by themselves.", ...notices] : ["gradtap report --follow does not answer. This is the last that it sent."];
    setText(byId("status"), lines.join("\n"));
    do await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    while (document.hidden);
    answer = await ask(version);
  }
}

{
  const { textContent, dataset: { version } } = byId("data");
  const data = JSON.parse(textContent);
  show(data);
  if (version) followJob(version, data.notices);
}
