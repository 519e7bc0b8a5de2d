// Whatever comes from the server reaches the page through textContent, never as markup.
const $ = (id) => document.getElementById(id);
const ROOT = new URL(".", location.href).href;
const CHART_ROWS = 8;
const CHART_HINT = $("chart-note").textContent;

const EXAMPLES = {
  "Skewed odds": {
    prompt: "Write five random bits.",
    kind: "ebnf",
    grammar: `# Masking picks each bit without looking ahead.
# Compare odds shows what that does.
root ::= "00000" | "1" bit bit bit bit
bit  ::= "0" | "1"`,
  },
  "JSON record": {
    prompt: "Ada Lovelace, 36, writes programs and studies mathematics. Describe her as JSON.",
    kind: "json",
    grammar: `{
  "type": "object",
  "properties": {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "field": {"enum": ["art", "mathematics", "medicine"]}
  },
  "required": ["name", "age", "field"],
  "additionalProperties": false
}`,
  },
  Arithmetic: {
    prompt: "Write a sum that equals twelve.",
    kind: "ebnf",
    grammar: `root    ::= product ((" + " | " - ") product)*
product ::= factor (" * " factor)*
factor  ::= [1-9] [0-9]{0,2} | "(" root ")"`,
  },
  Date: { prompt: "When did people first land on the Moon?", kind: "regex", grammar: "\\d{4}-\\d{2}-\\d{2}" },
  Sentiment: {
    prompt: "In one word, is this review positive, negative or mixed? The soup was cold and the waiter rude.",
    kind: "choice",
    grammar: "Positive\nNegative\nMixed",
  },
  "Free text": { prompt: "Why is the sky blue?", kind: "none", grammar: "" },
};

let image = null;
let running = null;

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function say(id, text) {
  Object.assign($(id), { textContent: text, hidden: !text });
}

// The request

function grammar() {
  const [type, text] = [$("kind").value, $("grammar").value];
  if (type === "none" || !text.trim()) return undefined;
  // A schema goes as text, so that the server's line numbers are the editor's.
  return { type, value: type === "choice" ? text.split("\n").filter(Boolean) : text };
}

function payload(overrides = {}) {
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  const parameters = {
    grammar: grammar(),
    alignment: (grammar() && $("alignment").value) || undefined,
    temperature: number("temperature"),
    max_new_tokens: number("max-tokens"),
    seed: number("seed"),
    adapter_id: $("adapter-row").hidden ? undefined : $("adapter").value,
    images: image ? [image] : undefined,
  };
  return { inputs: $("prompt").value, parameters: { ...parameters, ...overrides } };
}

function curl(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = $("key-row").hidden ? "" : ' -H "Authorization: Bearer $ENDPOINT_API_KEY"';
  const command = `curl ${quoted(ROOT)} -H 'Content-Type: application/json'${key}`;
  // On stdin, since an image is longer than an argument may be.
  return `${command} -d @- <<'JSON'\n${JSON.stringify(body)}\nJSON`;
}

async function post(body, signal) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(ROOT, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
    refresh();
    throw new Error("This server needs its API key. Enter it above.");
  }
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error ?? `The server answered ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error);
      yield event;
    }
  }
}

// The editor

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

function showError(message) {
  if (!message.startsWith("grammar")) return say("error", message);
  say("grammar-error", message.replace(/^grammar[.\w]*: /, ""));
  const [, line, column] = (message.match(/line (\d+), column (\d+)/) ?? []).map(Number);
  if (!line) return;
  const lines = $("grammar").value.split("\n");
  const before = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")];
  const place = before.join("\n").length;
  $("grammar").focus();
  $("grammar").setSelectionRange(place, place + 1);
  $("grammar").scrollTop = (line - 4) * $("lines").firstChild.offsetHeight;
  drawLines(line);
}

function refresh() {
  $("grammar").disabled = $("kind").value === "none";
  $("alignment").disabled = !grammar();
  $("generate").disabled = Boolean(running);
  $("compare").disabled = Boolean(running) || !grammar();
  $("stop").hidden = !running;
  $("preview").hidden = $("remove-image").hidden = !image;
  $("copy").textContent = "Copy";
  $("curl").textContent = curl(payload(image ? { images: ["(Copy includes the image)"] } : {}));
}

function clearErrors() {
  say("error", "");
  say("grammar-error", "");
  drawLines();
}

function loadExample() {
  running?.abort();
  for (const id of ["output", "verdict", "chart"]) $(id).replaceChildren();
  say("warnings", "");
  say("chart-note", CHART_HINT);
  for (const [id, value] of Object.entries(EXAMPLES[$("example").value])) $(id).value = value;
  clearErrors();
  refresh();
}

// Running

async function run(action) {
  if (running || !$("form").reportValidity()) return;
  running = new AbortController();
  clearErrors();
  refresh();
  try {
    await action(running.signal);
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
  } finally {
    running = null;
    refresh();
  }
}

async function generate(signal) {
  const badges = (...list) => {
    const shown = list.filter(([text]) => text);
    $("verdict").replaceChildren(...shown.map(([text, className = ""]) => element("span", text, { className })));
  };
  const began = performance.now();
  let last = null;
  $("output").textContent = $("output").dataset.empty = "";
  say("warnings", "");
  badges(["generating…"]);
  try {
    for await (const event of events(await post(payload({ stream: true }), signal))) {
      $("output").append(event.token.text);
      $("output").scrollTop = $("output").scrollHeight;
      if (event.details) last = event;
    }
    if (!last) throw new Error("The connection closed before the answer was complete.");
  } finally {
    badges([signal.aborted ? "stopped" : "failed", "bad"]);
  }
  $("output").textContent = last.generated_text;
  say("warnings", (last.warnings ?? []).join(" "));
  const { finish_reason: reason, generated_tokens: count } = last.details;
  const aligned = last.alignment;
  badges(
    [last.valid === true && "valid", "good"],
    [last.valid === false && "not valid", "bad"],
    [reason === "length" && "cut off at the token or time limit", "bad"],
    [aligned && (aligned.exact ? "exact draw" : `${aligned.method}, approximate`)],
    [`${count} token${count === 1 ? "" : "s"} in ${((performance.now() - began) / 1000).toFixed(1)} s`],
  );
}

async function compare(signal) {
  const n = Number($("samples").value);
  // Both sides sample the whole distribution, whatever the model's generation config would cut off.
  const common = { n, do_sample: true, top_k: 0, top_p: 1, min_p: 0, response_style: "generated_text" };
  common.temperature = Number($("temperature").value) || 1;
  const bodies = { mask: payload({ ...common, alignment: "mask" }), exact: payload({ ...common, alignment: "exact" }) };
  const texts = {};
  $("chart").replaceChildren();
  try {
    for (const [method, body] of Object.entries(bodies)) {
      say("chart-note", `Drawing ${n} ${method === "mask" ? "masked" : "exact"} samples…`);
      const samples = await (await post(body, signal)).json();
      const usable = samples.filter((each) => each.valid && (method === "mask" || each.alignment.exact));
      texts[method] = usable.map((each) => each.generated_text);
    }
  } finally {
    say("chart-note", signal.aborted ? "Stopped." : "No odds were drawn.");
  }
  drawChart(texts);
  const lost = 2 * n - texts.mask.length - texts.exact.length;
  const left = lost ? ` ${lost} more were cut off or not exact, and are left out.` : "";
  const counted = `${texts.mask.length} masked and ${texts.exact.length} exact samples`;
  say("chart-note", `Shares of ${counted} at temperature ${common.temperature}.${left}`);
}

function drawChart(texts) {
  const shares = new Map();
  for (const [method, drawn] of Object.entries(texts)) {
    for (const text of drawn) {
      if (!shares.has(text)) shares.set(text, { label: text.replaceAll("\n", "↵") || "(empty)", mask: 0, exact: 0 });
      shares.get(text)[method] += 1 / drawn.length;
    }
  }
  const rows = [...shares.values()].sort((a, b) => b.mask + b.exact - a.mask - a.exact);
  if (rows.length > CHART_ROWS) {
    const rare = rows.splice(CHART_ROWS - 1);
    const total = (method) => rare.reduce((sum, row) => sum + row[method], 0);
    rows.push({ label: `(${rare.length} others)`, mask: total("mask"), exact: total("exact") });
  }
  const widest = Math.max(...rows.flatMap((row) => [row.mask, row.exact]));
  for (const row of rows) {
    const line = element("div", "", { role: "row" });
    line.append(element("div", row.label, { role: "rowheader", title: row.label }));
    for (const method of ["mask", "exact"]) {
      const share = texts[method].length ? `${(100 * row[method]).toFixed(0)}%` : "no samples";
      const cell = element("div", share, { role: "cell", className: method, ariaLabel: `${method} ${share}` });
      cell.prepend(element("i", ""));
      cell.firstChild.style.width = `${(85 * row[method]) / widest}%`;
      line.append(cell);
    }
    $("chart").append(line);
  }
}

// Setting up

async function connect() {
  const response = await fetch(`${ROOT}info`).catch(() => null);
  if (!response?.ok) {
    say("model", response ? "The model is not ready yet…" : "The server does not answer…");
    return setTimeout(connect, 1000);
  }
  const info = await response.json();
  const precision = info.quantization === "none" ? info.dtype : info.quantization;
  say("model", `${info.model_id} · ${precision} on ${info.device}`);
  $("adapter").replaceChildren(...info.adapters.map((name) => element("option", name, { value: name })));
  $("adapter").value = info.default_adapter;
  $("adapter-row").hidden = info.adapters.length < 2;
  $("image-row").hidden = !info.takes_images;
  refresh();
}

function setImage(url) {
  image = url;
  if (url) $("preview").src = url;
  else $("image").value = "";
  refresh();
}

$("example").append(...Object.keys(EXAMPLES).map((name) => element("option", name)));
$("example").onchange = loadExample;
$("form").oninput = refresh;
$("grammar").oninput = $("kind").onchange = clearErrors;
$("grammar").onscroll = followScroll;
$("form").onsubmit = (event) => {
  event.preventDefault();
  run(generate);
};
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
$("compare").onclick = () => run(compare);
$("stop").onclick = () => running?.abort();
$("remove-image").onclick = () => setImage(null);
$("image").onchange = () => {
  const [file] = $("image").files;
  if (!file) return setImage(null);
  const reader = new FileReader();
  reader.onload = () => setImage(reader.result);
  reader.readAsDataURL(file);
};
$("copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText(curl(payload()));
    $("copy").textContent = "Copied";
  } catch {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    $("curl").textContent = curl(payload());
    getSelection().selectAllChildren($("curl"));
    $("copy").textContent = "Press Ctrl+C";
  }
};
loadExample();
connect();
