"""What `probabilities` adds to the cost of a reply: python -m benchmarks.probabilities"""

import argparse
import itertools
import statistics
import time

from benchmarks import prompts
from benchmarks.pairing import median, print_table, ratio
from endpoint import EndpointHandler

# The tickets are made up.
EXAMPLES = {
    "bug": "The export button does nothing when I click it.",
    "billing": "Why is this month's invoice higher than the last?",
    "refund": "I cancelled within a day and want my money back.",
    "feature": "Could you add a dark theme?",
    "account": "I need to change the email address that I log in with.",
    "other": "Are you hiring?",
}
TICKETS = [
    "I was charged twice for my subscription this month, and nobody has answered my two emails about it. "
    "The second payment left my account on Tuesday.",
    "Since the last update the app closes as soon as I open the settings page on my phone. I have tried "
    "installing it again, which did not help.",
    "We would love a way to schedule reports so that they reach the whole team every Monday morning without "
    "anyone having to log in.",
    "My colleague has left the company and was the only owner of our workspace. How do we give that role to "
    "someone else?",
]
INSTRUCTION = f"Classify the ticket as one of: {', '.join(EXAMPLES)}. Answer with the label alone."
TAGS = itertools.count(1000)


def chat(system, text, examples=()):
    """A new number opens the text, so that no cache holds more than what comes before it."""
    messages = [{"role": "system", "content": system}]
    for label in examples:
        messages += [{"role": "user", "content": EXAMPLES[label]}, {"role": "assistant", "content": label}]
    return [*messages, {"role": "user", "content": f"{next(TAGS)}. {text}"}]


def timed(handler, chats, grammar, probabilities):
    payload = {"grammar": grammar, "do_sample": False, "probabilities": probabilities}
    start = time.perf_counter()
    items = [handler(payload | {"inputs": messages})[0] for messages in chats]
    return 1000 * (time.perf_counter() - start) / len(items), items


def compare(handler, name, make_chats, grammar, rounds):
    timed(handler, make_chats()[:1], grammar, False)
    plain, scored, items = [], [], []
    for _ in range(rounds):
        plain.append(timed(handler, make_chats(), grammar, False)[0])
        milliseconds, items = timed(handler, make_chats(), grammar, True)
        scored.append(milliseconds)
    if any("probability_bounds" in item for item in items):
        raise RuntimeError(f"{name}: a limit ended the search")
    valid = [item["valid_probability"] for item in items if "valid_probability" in item]
    share = f"{statistics.median(valid):.2g}" if valid else ""
    return [name, share, median(plain, ",.0f"), median(scored, ",.0f"), ratio(scored, plain)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    labels = {"type": "choice", "value": list(EXAMPLES)}
    numbers = {"type": "choice", "value": [f"{number:03}" for number in range(1000)]}
    person = {"type": "json", "value": prompts.PERSON_SCHEMA}
    cases = [
        (
            "Six labels, with examples",
            lambda: [chat(INSTRUCTION, text, EXAMPLES) for text in TICKETS],
            labels,
        ),
        ("Six labels, instruction alone", lambda: [chat(INSTRUCTION, text) for text in TICKETS], labels),
        (
            "Four JSON fields",
            lambda: [chat(prompts.EXTRACT_PERSON, text) for text in prompts.PASSAGES],
            person,
        ),
    ]
    with EndpointHandler(args.model, max_time=3600) as handler:
        rows = [compare(handler, *case, args.rounds) for case in cases]
        pick = "Reply with a random number of three digits."
        rows.append(compare(handler, "1,000 labels", lambda: [chat(pick, "Go.")], numbers, 1))
    print_table(["Work", "Valid probability", "Greedy reply, ms", "With probabilities, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
