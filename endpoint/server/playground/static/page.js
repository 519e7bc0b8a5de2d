// Ties the form to the cards, and starts the page.

// The AbortController of the action that is running.
let running = null;
// For each card that has a result, the request that gave it.
const shownFor = new Map();

function requestOf(card) {
  // The chart chooses its own alignments.
  return JSON.stringify(payload(card === "odds" ? { alignment: undefined, probabilities: undefined } : {}));
}

function refresh() {
  const asks = asksQuestions();
  document.querySelector("main").classList.toggle("asking", asks);
  // A hidden field that is not valid would block the form without saying so.
  for (const input of document.querySelectorAll(".generating input")) input.disabled = asks;
  $("prompt-label").textContent = asks ? "Input" : "Prompt";
  $("grammar-label").textContent = asks ? "Questions" : "Grammar";
  $("generate").textContent = asks ? "Ask" : "Generate";
  $("source-row").hidden = !hasQuotes();
  $("grammar").disabled = $("kind").value === "none";
  $("alignment").disabled = !grammar();
  $("generate").disabled = Boolean(running);
  $("compare").disabled = Boolean(running) || !grammar();
  $("stop").hidden = !running;
  $("forget").hidden = !drafts.has($("example").value);
  $("preview").hidden = !image;
  $("remove-image").hidden = !image;
  $("copy").textContent = "Copy";
  $("curl").textContent = curl(payload({}, image && "(Copy includes the image)"));
  for (const card of ["answer", "odds"]) {
    $(card).classList.toggle("stale", shownFor.has(card) && shownFor.get(card) !== requestOf(card));
  }
  noteStraySpaces();
}

function loadChosen() {
  running?.abort();
  shownFor.clear();
  clearAnswer();
  clearOdds();
  showChosen();
  clearErrors();
  refresh();
}

// `action` fills these cards. It is given the request as it was, as the form may change meanwhile.
async function run(cards, action) {
  if (running || !$("form").reportValidity()) return;
  running = new AbortController();
  for (const card of cards) shownFor.set(card, requestOf(card));
  clearErrors();
  refresh();
  try {
    await action(payload(), running.signal);
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
  } finally {
    running = null;
    refresh();
  }
}

function generate() {
  if (asksQuestions()) return run(["answer"], askQuestions);
  const chartIsCurrent = $("chart").hasChildNodes() && shownFor.get("odds") === requestOf("odds");
  if (grammar()?.type !== "choice" || chartIsCurrent) return run(["answer"], streamAnswer);
  return run(["answer", "odds"], async (body, signal) => {
    clearOdds();
    await streamAnswer(body, signal);
    await chartOdds(body, 0, signal);
  });
}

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

$("example").onchange = loadChosen;
$("forget").onclick = () => {
  forgetDraft();
  loadChosen();
};
$("form").oninput = ({ target }) => {
  if (DRAFTED.includes(target.id)) keepDraft();
  if (["kind", "grammar"].includes(target.id)) clearErrors();
  refresh();
};
$("grammar").onscroll = followScroll;
$("form").onsubmit = (event) => {
  event.preventDefault();
  generate();
};
$("form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
};
$("compare").onclick = () => run(["odds"], (body, signal) => chartOdds(body, Number($("samples").value), signal));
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
fillMenu();
loadChosen();
connect();
