"""What drafting and prefix reuse gain: python -m benchmarks.extraction

Each round times both sides of a pair in turn. Medians of the paired ratios are reported.
"""

import argparse
import statistics
import time

from endpoint import EndpointHandler

SYSTEM = 'Extract the person as JSON with the keys "full_name", "home_city", "occupation" and "age_in_years".'
FIELDS = {"full_name": "string", "home_city": "string", "occupation": "string", "age_in_years": "integer"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
PASSAGES = [
    "Marta Kowalczyk, a 41-year-old structural engineer from Gdansk, opened the new bridge on Friday.",
    "In Buenos Aires, pastry chef Ignacio Ferreyra, 29, has won the national prize again.",
    "At 63, Oluwaseun Adeyemi still works as a ferry captain in his home town of Lagos.",
    "Wellington's own Hannah Whitcombe is a marine biologist. She turned 35 last week.",
]


def timed(handler, payloads):
    start = time.perf_counter()
    items = [handler(payload)[0] for payload in payloads]
    return time.perf_counter() - start, items


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    plain, drafting = (EndpointHandler(args.model, draft_tokens=count, max_time=600) for count in (0, 9))

    def extraction(number):
        for passage in PASSAGES:
            chat = [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": f"{number}. {passage}"},
            ]
            yield {"inputs": chat, "grammar": {"type": "json", "value": SCHEMA}, "temperature": 0}

    def story(number):
        yield {"inputs": f"{number}. Tell a story.", "temperature": 1, "seed": number, "max_new_tokens": 96}

    for workload in (extraction, story):
        ratios, rates = [], []
        for number in range(args.rounds):
            (slow, expected), (fast, items) = (timed(side, workload(number)) for side in (plain, drafting))
            assert items == expected, "drafting changed a sample"
            ratios.append(slow / fast)
            rates.append(sum(item.get("valid", False) for item in items) / fast)
        rate = f", {statistics.median(rates):.2f} valid objects/s" if workload is extraction else ""
        print(f"{workload.__name__}: drafting is {statistics.median(ratios):.2f}x as fast{rate}")

    tokenizer, times = plain.service.loaded.tokenizer, []
    for number in range(args.rounds):
        text = tokenizer.decode(tokenizer.encode(f"{number}. " + " ".join(PASSAGES * 30))[:2000])
        payloads = (
            {"inputs": text + end, "template": "raw", "max_new_tokens": 1} for end in (" Who", " Where")
        )
        times.append([timed(plain, [payload])[0] for payload in payloads])
    cold, cached = map(statistics.median, zip(*times, strict=True))
    print(f"first token after 2,000: cold {cold:.2f} s, cached {cached:.3f} s, {cold / cached:.0f}x sooner")


if __name__ == "__main__":
    main()
