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
  if (!/^(grammar|questions)/.test(message)) return say("error", message);
  say("grammar-error", message.replace(/^grammar[.\w]*: /, ""));
  const range = placeOf(message, $("grammar").value);
  if (range) mark(...range);
}

// The start and end in `text` of what the message points at, or null.
function placeOf(message, text) {
  const [, path] = message.match(/^questions(\[\S*?):/) ?? [];
  if (path) return placeOfPointer(`${path.replaceAll("]", "").replace(/[[.]/g, "/")}/`, text);
  const inSchema = message.match(/(?:keyword '([^']+)' )?at #(\S*?)[:;,]?(?:\s|$)/);
  if ($("kind").value === "json" && inSchema) {
    const [, keyword = "", fragment] = inSchema;
    return placeOfPointer(`${decodeURIComponent(fragment)}/${keyword}/`, text);
  }
  const [, character] = message.match(/, character (\d+):/) ?? [];
  if ($("kind").value === "regex" && character) {
    const start = firstCharacters(text, character - 1).length;
    return [start, start + 1];
  }
  const [, line, column = 1] = message.match(/\bline (\d+)(?:, column (\d+))?/) ?? [];
  if (!line) return null;
  const lines = text.split("\n");
  const start = [...lines.slice(0, line - 1), firstCharacters(lines[line - 1] ?? "", column - 1)].join("\n").length;
  return [start, start + 1];
}

// The server counts characters, while a JavaScript string counts some of them twice.
function firstCharacters(text, count) {
  return [...text].slice(0, count).join("");
}

// The deepest value of the text that lies on the way to `target`.
function placeOfPointer(target, text) {
  const onTheWay = [...jsonPlaces(text)].filter(([pointer]) => target.startsWith(`${pointer}/`));
  return onTheWay.at(-1)?.[1] ?? null;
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
