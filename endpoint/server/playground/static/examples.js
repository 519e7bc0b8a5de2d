// What the Example menu offers. Each grammar is bounded, so that a sample ends before the token limit.
const LETTER =
  "hi, this is marta kowalczyk from gdansk. two oak chairs arrived on monday 📦 but one has a cracked leg.";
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
  Quotes: {
    prompt: `${LETTER}\n\nGive the customer's name, city, problem and email as JSON.`,
    source: LETTER,
    kind: "json",
    grammar: `{
  "type": "object",
  "properties": {
    "name": {"type": "string", "format": "quote"},
    "city": {"type": "string", "format": "quote"},
    "problem": {"type": "string", "format": "quote"},
    "email": {"type": ["string", "null"], "format": "quote"}
  },
  "required": ["name", "city", "problem", "email"],
  "additionalProperties": false
}`,
  },
  Questions: {
    prompt: "I was charged twice for my order, and nobody answers my emails. I want my money back today.",
    kind: "questions",
    grammar: `[
  {"type": "predicate",
   "instructions": "Does the customer want a refund?"},
  {"type": "choice",
   "instructions": "What is the message about?",
   "choices": [{"value": "billing"}, {"value": "delivery"},
               {"value": "a broken product"}]},
  {"type": "score",
   "instructions": "How does the customer feel?",
   "levels": [{"label": "happy"}, {"label": "calm"},
              {"label": "angry"}]}
]`,
  },
  Arithmetic: {
    prompt: "Write a short arithmetic expression, and nothing else.",
    kind: "ebnf",
    grammar: `root     ::= term (operator term){1,3}
term     ::= number | "(" number operator number ")"
operator ::= " + " | " - " | " * "
number   ::= [1-9] [0-9]?`,
  },
  Date: {
    prompt: "People first landed on the Moon on 20 July 1969. Write that date as YYYY-MM-DD.",
    kind: "regex",
    grammar: "19\\d\\d-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
  },
  Sentiment: {
    prompt: "In one word, is this review positive, negative or mixed? The soup was cold and the waiter rude.",
    kind: "choice",
    grammar: "Positive\nNegative\nMixed",
  },
  "Free text": { prompt: "Why is the sky blue?", kind: "none", grammar: "" },
};
