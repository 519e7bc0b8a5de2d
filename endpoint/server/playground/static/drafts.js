// The user's own texts. Editing an example starts a new draft, so neither an example nor a reload loses one.
const DRAFT_KEY = "playground.draft.";
const CHOSEN_KEY = "playground.chosen";
const DRAFTED = ["prompt", "kind", "grammar", "source"];
const drafts = new Map();

// A browser may refuse storage, or have no room left. Drafts then last until the page is closed.
function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

function draftTitle(draft) {
  const start = (draft.prompt.trim() || draft.grammar.trim()).slice(0, 40);
  return `Yours: ${start || "(empty)"}`;
}

function addDraft(key, draft) {
  drafts.set(key, draft);
  $("example").append(element("option", draftTitle(draft), { value: key }));
}

function fillMenu() {
  $("example").append(...Object.keys(EXAMPLES).map((name) => element("option", name)));
  const keys = withStorage((storage) => Object.keys(storage)) ?? [];
  for (const key of keys.filter((each) => each.startsWith(DRAFT_KEY)).sort()) {
    withStorage((storage) => addDraft(key, JSON.parse(storage.getItem(key))));
  }
  const chosen = withStorage((storage) => storage.getItem(CHOSEN_KEY));
  if (drafts.has(chosen) || Object.hasOwn(EXAMPLES, chosen)) $("example").value = chosen;
}

function showChosen() {
  const key = $("example").value;
  const chosen = drafts.get(key) ?? EXAMPLES[key];
  for (const id of DRAFTED) $(id).value = chosen[id] ?? "";
  withStorage((storage) => storage.setItem(CHOSEN_KEY, key));
}

function keepDraft() {
  const draft = Object.fromEntries(DRAFTED.map((id) => [id, $(id).value]));
  let key = $("example").value;
  if (!drafts.has(key)) {
    key = DRAFT_KEY + Date.now();
    addDraft(key, draft);
    $("example").value = key;
  }
  drafts.set(key, draft);
  $("example").selectedOptions[0].textContent = draftTitle(draft);
  withStorage((storage) => {
    storage.setItem(key, JSON.stringify(draft));
    storage.setItem(CHOSEN_KEY, key);
  });
}

function forgetDraft() {
  const key = $("example").value;
  drafts.delete(key);
  withStorage((storage) => storage.removeItem(key));
  $("example").selectedOptions[0].remove();
  $("example").selectedIndex = 0;
}
