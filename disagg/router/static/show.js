// Putting text and numbers on the page. Nothing is ever parsed as HTML.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Text that has not changed is left alone, so a selection survives and a screen reader does not repeat it. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showIfAny(element, text) {
  element.hidden = !text;
  setText(element, text ?? "");
}

const count = (number) => number.toLocaleString("en");
const sentence = (text) => text.replace(/^[a-z]+\b(?!_)/, (word) => word[0].toUpperCase() + word.slice(1));

function duration(ms) {
  return ms >= 999.5 ? `${(ms / 1000).toFixed(ms < 1e4 ? 2 : 1)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}

function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}
