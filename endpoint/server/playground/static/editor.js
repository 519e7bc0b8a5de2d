// The grammar's editor: line numbers, and the place that an error names.
function drawLines(faulty = 0) {
  const rows = $("grammar").value.split("\n").map((_, index) => element("div", index + 1));
  rows[faulty - 1]?.classList.add("faulty");
  $("lines").replaceChildren();
  for (const row of rows) $("lines").append(row);
  followScroll();
}

function followScroll() {
  $("lines").style.translate = `0 ${-$("grammar").scrollTop}px`;
}

function clearErrors() {
  say("error", "");
  say("grammar-error", "");
  drawLines();
}

function noteStraySpaces() {
  const choices = $("kind").value === "choice" ? $("grammar").value.split("\n") : [];
  const place = choices.findIndex((choice) => choice !== choice.trim());
  const note = `Line ${place + 1} begins or ends with a space, which is part of the choice.`;
  say("grammar-note", place < 0 ? "" : note);
}

function showError(message) {
  if (!message.startsWith("grammar")) return say("error", message);
  say("grammar-error", message.replace(/^grammar[.\w]*: /, ""));
  const range = placeOf(message, $("grammar").value);
  if (range) mark(...range);
}

// The start and end in `text` of what the message points at, or null.
function placeOf(message, text) {
  const [, line, column = 1] = message.match(/\bline (\d+)(?:, column (\d+))?/) ?? [];
  if (line) {
    const lines = text.split("\n");
    // The server counts characters, and JavaScript counts halves of some.
    const before = [...(lines[line - 1] ?? "")].slice(0, column - 1).join("");
    const start = [...lines.slice(0, line - 1), before].join("\n").length;
    return [start, start + 1];
  }
  if ($("kind").value === "json" && message.includes("#/")) {
    return placeOfPointer(message.slice(message.indexOf("#/") + 1), text);
  }
  return null;
}

// `words` begin with a JSON Pointer, whose keys may hold spaces. The longest that the text has is taken.
function placeOfPointer(words, text) {
  let best = null;
  for (const [pointer, range] of jsonPlaces(text)) {
    const fits = words.startsWith(pointer) && /^($|[/\s:;,.)'"])/.test(words.slice(pointer.length));
    if (fits && pointer.length >= (best?.pointer.length ?? 1)) best = { pointer, range };
  }
  return best?.range ?? null;
}

// For each value in valid JSON text, its pointer and the range of its first token.
function* jsonPlaces(text) {
  // For each open list its current index, and for each open object its current key.
  const path = [];
  for (const token of text.matchAll(/("(?:[^"\\]|\\.)*")(\s*:)?|[^\s{}[\],]+|\S/g)) {
    const [word, string, isKey] = token;
    const last = path.length - 1;
    if (isKey) {
      path[last] = JSON.parse(string).replaceAll("~", "~0").replaceAll("/", "~1");
    } else if (word === ",") {
      if (typeof path[last] === "number") path[last] += 1;
    } else if (word === "}" || word === "]") {
      path.pop();
    } else {
      yield [path.map((key) => `/${key}`).join(""), [token.index, token.index + word.length]];
      if (word === "{") path.push("");
      if (word === "[") path.push(0);
    }
  }
}

function mark(start, end) {
  const editor = $("grammar");
  const before = editor.value.slice(0, start).split("\n");
  editor.focus();
  editor.setSelectionRange(start, end);
  $("ruler").textContent = before.at(-1);
  editor.scrollLeft = $("ruler").offsetWidth - editor.clientWidth / 2;
  editor.scrollTop = (before.length - 4) * $("lines").firstChild.offsetHeight;
  $("ruler").textContent = "";
  drawLines(before.length);
}
