// The Output card: the streamed thought and answer, the verdict, and each field's confidence.
const CUT_OFF = { length: "cut off at the token limit", time: "cut off at the time limit" };
const OTHER_VALUES = 3;

function clearAnswer() {
  for (const id of ["output", "thought", "verdict", "answers"]) $(id).replaceChildren();
  for (const id of ["thought-box", "quoted-box", "fields"]) $(id).hidden = true;
  say("warnings", "");
}

function badge(text, className = "") {
  return element("span", text, { className });
}

function extend(id, text) {
  $(id).append(text);
  $(id).scrollTop = $(id).scrollHeight;
}

async function streamAnswer(body, signal) {
  const began = performance.now();
  let last = null;
  clearAnswer();
  $("output").dataset.empty = "";
  $("verdict").append(badge("generating…"));
  try {
    const response = await post({ ...body, parameters: { ...body.parameters, stream: true } }, signal);
    for await (const event of events(response)) {
      if (event.reasoning) {
        $("thought-box").hidden = false;
        extend("thought", event.reasoning);
      }
      if (event.token.text && !event.token.special) extend("output", event.token.text);
      if (event.details) last = event;
    }
    if (!last) throw new Error(CONNECTION_LOST);
  } catch (error) {
    showFailure(signal);
    throw error;
  }
  $("output").textContent = last.generated_text;
  say("warnings", (last.warnings ?? []).join("\n"));
  showVerdict(last, (performance.now() - began) / 1000);
  showFields(last.fields ?? {});
  if (last.quotes) showQuotes(body.parameters.quote_from ?? body.inputs, last.quotes);
}

function showFailure(signal) {
  $("verdict").replaceChildren(badge(signal.aborted ? "stopped" : "failed", "bad"));
}

function showVerdict(last, seconds) {
  const { finish_reason: reason, generated_tokens: count } = last.details;
  const badges = [];
  if (last.valid === true) badges.push(badge("valid", "good"));
  if (last.valid === false) badges.push(badge("not valid", "bad"));
  if (reason in CUT_OFF) badges.push(badge(CUT_OFF[reason], "bad"));
  if (last.alignment) badges.push(badge(last.alignment.exact ? "exact draw" : `${last.alignment.method}, approximate`));
  badges.push(badge(`${count} token${count === 1 ? "" : "s"} in ${seconds.toFixed(1)} s`));
  $("verdict").replaceChildren(...badges);
}

function showFields(fields) {
  const rows = Object.entries(fields).map(([pointer, field]) => fieldRow(pointer, field));
  $("fields").tBodies[0].replaceChildren(...rows);
  $("fields").hidden = rows.length === 0;
}

function fieldRow(pointer, { value, probability, probabilities = {} }) {
  const own = typeof value === "string" ? value : JSON.stringify(value);
  const others = Object.entries(probabilities).filter(([name]) => name !== own);
  others.sort((a, b) => b[1] - a[1]);
  const listed = others.slice(0, OTHER_VALUES).map(([name, share]) => `${visible(name)} ${percent(share)}`);
  const confidence = element("td", percent(probability));
  confidence.prepend(element("meter", "", { value: probability, low: 0.5, high: 0.8, optimum: 1 }));
  const row = element("tr", "");
  row.append(element("td", pointer || "(the value)"), element("td", JSON.stringify(value)));
  row.append(confidence, element("td", listed.join(", ")));
  return row;
}
