// From the form to a request, and from the server's reply to events or a readable error.
const ROOT = new URL(".", location.href).href;
const NO_SERVER = "The server does not answer. Check that it is still running.";
const CONNECTION_LOST = "The connection closed before the answer was complete.";

// The chosen image, as a data URL.
let image = null;

const asksQuestions = () => $("kind").value === "questions";
const hasQuotes = () => $("kind").value === "json" && /"format"\s*:\s*"quote"/.test($("grammar").value);

function grammar() {
  const type = $("kind").value;
  const text = $("grammar").value;
  if (type === "none" || asksQuestions() || !text.trim()) return undefined;
  // A schema goes as text, so that the server's line numbers are the editor's.
  return { type, value: type === "choice" ? text.split("\n").filter(Boolean) : text };
}

function questions() {
  try {
    return JSON.parse($("grammar").value);
  } catch {
    // As text, so that the server says where it is wrong.
    return $("grammar").value;
  }
}

function decisionPayload(model, picture) {
  const text = $("prompt").value;
  const content = [{ type: "input_image", image_url: picture }, { type: "input_text", text }];
  return { model, input: picture ? [{ role: "user", content }] : text, questions: questions() };
}

function payload(overrides = {}, picture = image) {
  const adapter = $("adapter-row").hidden ? undefined : $("adapter").value;
  if (asksQuestions()) return decisionPayload(adapter, picture);
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  const constraint = grammar();
  const parameters = {
    grammar: constraint,
    alignment: (constraint && $("alignment").value) || undefined,
    temperature: number("temperature"),
    max_new_tokens: number("max-tokens"),
    seed: number("seed"),
    adapter_id: adapter,
    images: picture ? [picture] : undefined,
    quote_from: (hasQuotes() && $("source").value) || undefined,
    enable_thinking: $("thinking").value ? $("thinking").value === "true" : undefined,
  };
  if (!constraint) parameters.answer_only = true;
  // The deployment's own style may have no place for confidences.
  if (constraint?.type === "json") Object.assign(parameters, { probabilities: true, response_style: "generated_text" });
  return { inputs: $("prompt").value, parameters: { ...parameters, ...overrides } };
}

function routeOf(body) {
  return "questions" in body ? `${ROOT}v1/decisions` : ROOT;
}

function curl(body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = $("key-row").hidden ? "" : ' -H "Authorization: Bearer $ENDPOINT_API_KEY"';
  const command = `curl ${quoted(routeOf(body))} -H 'Content-Type: application/json'${key}`;
  // On stdin, since an image is longer than an argument may be.
  return `${command} -d @- <<'JSON'\n${JSON.stringify(body)}\nJSON`;
}

// The browser's own words for a broken connection, such as "Failed to fetch", name no cause.
function orSay(message, promise) {
  return promise.catch(() => {
    throw new Error(message);
  });
}

async function post(body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("This API key has a character that a browser cannot send. Check it above.");
  if (key) headers.Authorization = `Bearer ${key}`;
  const sent = fetch(routeOf(body), { method: "POST", headers, body: JSON.stringify(body), signal });
  const response = await orSay(NO_SERVER, sent);
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
    throw new Error(key ? "This API key is wrong. Check it above." : "This server needs its API key. Enter it above.");
  }
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error?.message ?? reply.error ?? `The server answered ${response.status}.`);
}

async function samplesFor(body, signal) {
  const parameters = { ...body.parameters, response_style: "generated_text" };
  const response = await post({ ...body, parameters }, signal);
  return orSay(CONNECTION_LOST, response.json());
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const chunk = await orSay(CONNECTION_LOST, reader.read());
    if (chunk.done) return;
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error);
      yield event;
    }
  }
}
