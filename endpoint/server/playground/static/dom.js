// Whatever comes from the server reaches the page through textContent, never as markup.
const $ = (id) => document.getElementById(id);

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function say(id, text) {
  Object.assign($(id), { textContent: text, hidden: !text });
}

// Strings that differ only in their white space must not look alike.
function visible(text) {
  const spaced = text.replace(/^ +| +$| {2,}/gm, (spaces) => "␣".repeat(spaces.length));
  return spaced.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll("\u00a0", "⍽") || "(empty)";
}

function percent(share, digits = 1) {
  return `${(100 * share).toFixed(digits)}%`;
}
