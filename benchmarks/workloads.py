"""The workloads of the speed benchmark. Each prints its own section of the report."""

import functools
import itertools
import json
import random
import re
from contextlib import closing

import jsonschema
from transformers import AutoConfig

from benchmarks import prompts
from benchmarks.jobs import CHAT, GREEDY, UNTRUNCATED, Job
from benchmarks.pairing import (
    BATCHING,
    OURS,
    PLAIN,
    RELEASE,
    UNDRAFTED,
    WARM_UP_TOKENS,
    Case,
    median,
    megabytes,
    peak,
    print_table,
    progress,
    ratio,
)

STREAMS = 16
SAMPLES = 64
# Enough for any valid reply, whatever --tokens says.
STRUCTURED_TOKENS = 96
LONG_PROMPT = 2000
CONTEXTS = (500, 1000, 2000)
CONTEXT_STEPS = 16

_UNUSED_TAGS = itertools.cycle(random.Random(0).sample(range(1000, 10000), 9000))


@functools.cache
def tag(*key):
    """A number for each key. It opens a prompt, so that no cache holds more than the system prompt."""
    return next(_UNUSED_TAGS)


def chat_case(bench, engine, work, streams, sampling, schema=None):
    def jobs(number):
        texts = [f"{tag(work, number, stream)}. {prompts.COUNTRIES}" for stream in range(streams)]
        return [Job(list(map(bench.prompt, texts)), bench.tokens, sampling, seed=number, schema=schema)]

    return Case(engine, work, jobs)


def token_rates(results):
    return {key: [result.tokens / result.seconds for result in rounds] for key, rounds in results.items()}


def streams(bench):
    one, many = "1 stream", f"{STREAMS} streams"
    cases = [chat_case(bench, engine, one, 1, CHAT) for engine in (OURS, UNDRAFTED, PLAIN)]
    cases += [chat_case(bench, engine, many, STREAMS, CHAT) for engine in (OURS, UNDRAFTED, BATCHING)]
    results = bench.measure(cases)
    rates = token_rates(results)
    options = ", ".join(f"{name} {value}" for name, value in CHAT.items())
    print(f"## Chat streams\n\nSampled with {options}; {bench.tokens} tokens a reply, prefill included.\n")
    header = [
        "Work",
        "Engine",
        "Tokens/s",
        "Against plain on one",
        "Ours, no drafting, against it",
        "Peak MB",
    ]
    rows = [
        [
            work,
            engine,
            median(rate, ".1f"),
            "" if engine == PLAIN else ratio(rate, rates[PLAIN, one]),
            "" if engine in (OURS, UNDRAFTED) else ratio(rates[UNDRAFTED, work], rate),
            peak(results[engine, work]),
        ]
        for (engine, work), rate in rates.items()
    ]
    print_table(header, rows)


def grammar(bench):
    cases = [chat_case(bench, PLAIN, "1 greedy", 1, GREEDY)]
    for count in (1, STREAMS):
        cases.append(chat_case(bench, UNDRAFTED, f"{count} greedy", count, GREEDY))
        cases.append(chat_case(bench, UNDRAFTED, f"{count} JSON", count, GREEDY, prompts.COUNTRIES_SCHEMA))
    rates = token_rates(bench.measure(cases))
    baseline, rows = rates[PLAIN, "1 greedy"], []
    for count in (1, STREAMS):
        free, constrained = rates[UNDRAFTED, f"{count} greedy"], rates[UNDRAFTED, f"{count} JSON"]
        overhead = ratio(free, constrained, "{:+.1%}", minus=1)
        rows.append([count, median(free, ".1f"), ratio(free, baseline), median(constrained, ".1f"), overhead])
    print("## The cost of a grammar\n")
    print(f"Ours, greedy, no drafting. Plain generate makes {median(baseline, '.1f')} tokens/s.\n")
    print_table(
        ["Streams", "Tokens/s", "Against plain on one", "Under a JSON grammar", "Time per token"], rows
    )


def print_valid_rates(results, is_valid, unit):
    valid = {
        engine: [sum(map(is_valid, result.texts)) for result in rounds]
        for (engine, _), rounds in results.items()
    }
    rates, rows = {}, []
    for (engine, _), rounds in results.items():
        rates[engine] = [count / result.seconds for count, result in zip(valid[engine], rounds, strict=True)]
    for (engine, _), rounds in results.items():
        rows.append(
            [
                engine,
                median(rates[engine], ".2f"),
                "" if engine == OURS else ratio(rates[OURS], rates[engine]),
                f"{sum(valid[engine])} of {sum(len(result.texts) for result in rounds)}",
                median([result.tokens / len(result.texts) for result in rounds], ".1f"),
                peak(rounds),
            ]
        )
    print_table(["Engine", f"Valid {unit}/s", "Ours against it", "Valid", "Tokens each", "Peak MB"], rows)


def is_person(text):
    try:
        jsonschema.validate(json.loads(text), prompts.PERSON_SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def extraction_case(bench, engine):
    def jobs(number):
        texts = [f"{tag(passage, number)}. {passage}" for passage in prompts.PASSAGES]
        chats = [bench.prompt(text, prompts.EXTRACT_PERSON) for text in texts]
        return [
            Job([chat], STRUCTURED_TOKENS, GREEDY, may_end=True, schema=prompts.PERSON_SCHEMA)
            for chat in chats
        ]

    return Case(engine, "extraction", jobs)


def extraction(bench):
    results = bench.measure([extraction_case(bench, engine) for engine in (OURS, UNDRAFTED)])
    print("## JSON extraction\n\nOne client, greedy, a shared system prompt and a new passage each time.\n")
    print_valid_rates(results, is_person, "objects")
    drafted, undrafted = (
        [run.texts for run in results[engine, "extraction"]] for engine in (OURS, UNDRAFTED)
    )
    print(f"Drafting left every object as it was: {drafted == undrafted}.\n")


def samples_case(bench, engine):
    def jobs(number):
        chat = bench.prompt(f"{tag('samples', number)}. {prompts.BIOGRAPHY}")
        options = {"seed": number * SAMPLES, "may_end": True, "gbnf": prompts.BIOGRAPHY_GBNF}
        return [Job([chat], STRUCTURED_TOKENS, UNTRUNCATED, samples=SAMPLES, **options)]

    return Case(engine, "samples", jobs)


def samples(bench):
    results = bench.measure([samples_case(bench, OURS)])
    print(f"## Many samples from one grammar\n\n{SAMPLES} samples of one prompt, masked, at temperature 1.\n")
    print_valid_rates(results, lambda text: bool(re.fullmatch(prompts.BIOGRAPHY_REGEX, text)), "samples")


def long_prompt(bench, opening, tokens, question):
    """About `tokens` long. Prompts with one opening are the same text, cut at different lengths."""
    template = len(bench.prompt(f"\n\n{question}").ids)
    passages = random.Random(opening).choices(prompts.PASSAGES, k=tokens // 10)
    ids = bench.tokenizer.encode(f"{opening}. " + " ".join(passages), add_special_tokens=False, verbose=False)
    return bench.prompt(f"{bench.tokenizer.decode(ids[: tokens - template])}\n\n{question}")


def first_token(bench):
    def case(engine, work, question):
        def jobs(number):
            # The questions have as many tokens, so the document is cut at the same place for both.
            return [Job([long_prompt(bench, tag("document", number), LONG_PROMPT, question)], 1, GREEDY)]

        return Case(engine, work, jobs)

    questions = dict(zip(("cold", "cached"), prompts.QUESTIONS, strict=True))
    results = bench.measure([case(OURS, *asked) for asked in questions.items()])
    cold, cached = ([1000 * result.seconds for result in results[OURS, work]] for work in questions)
    row = [
        median(cold, ",.0f"),
        median(cached, ".1f"),
        ratio(cold, cached, "{:.0f}x"),
        peak(results[OURS, "cached"]),
    ]
    print(f"## First token of a {LONG_PROMPT:,}-token prompt\n")
    print("Cold is a new document. Cached is the same one with another question at its end.\n")
    print_table(["Cold, ms", "Cached, ms", "Sooner by", "Peak MB"], [row])


def float32_bytes_per_token(model):
    config = AutoConfig.from_pretrained(model).get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * width * 4


def contexts(bench):
    openings = [tag("contexts", stream) for stream in range(STREAMS)]
    chats = {
        length: [long_prompt(bench, opening, length, prompts.QUESTIONS[0]) for opening in openings]
        for length in CONTEXTS
    }
    steps = max(2, min(bench.tokens, CONTEXT_STEPS))
    peaks, times = {}, {length: [] for length in CONTEXTS}
    # A new process and rising lengths, so that each peak belongs to its length.
    with closing(bench.fresh_worker(UNDRAFTED)) as worker:
        loaded = worker.peak_bytes()
        for length in CONTEXTS:
            prefill = worker.run([Job(chats[length], WARM_UP_TOKENS, CHAT)])
            progress(f"prefill to {length}: {prefill.seconds:.2f} s")
            peaks[length] = prefill.peak_bytes
        for number in range(1, bench.rounds + 1):
            for length in CONTEXTS:
                job = Job(chats[length], steps, CHAT, seed=number)
                times[length].append(1000 * worker.call("seconds_per_step", job))
    token_bytes, shortest = float32_bytes_per_token(bench.model), CONTEXTS[0]
    read = {
        length: token_bytes * sum(len(chat.ids) + steps / 2 for chat in chats[length]) for length in CONTEXTS
    }
    rows = [
        [
            f"{length:,}",
            megabytes(read[length]),
            f"{read[length] / read[shortest]:.2f}x",
            median(times[length], ".1f"),
            ratio(times[length], times[shortest]),
            megabytes(peaks[length]),
            f"{peaks[length] / peaks[shortest]:.2f}x",
        ]
        for length in CONTEXTS
    ]
    print(f"## {STREAMS} streams at long contexts\n")
    print("Ours, no drafting, distinct prompts, prefill left out. Keys and values are counted as float32.")
    print(f"Loading alone peaks at {megabytes(loaded)} MB.\n")
    print_table(
        ["Context", "Keys and values a step, MB", "Growth", "Step, ms", "Growth", "Peak MB", "Growth"], rows
    )


def accuracy(bench):
    job = Job([bench.prompt(prompts.COUNTRIES)], bench.tokens, GREEDY, may_end=True)
    expected, rows = bench.worker(PLAIN).call("scored_tokens", job), []
    for engine in (OURS, UNDRAFTED):
        found = bench.worker(engine).call("scored_tokens", job)
        errors = []
        for (token, logprob), (plain_token, plain_logprob) in zip(found, expected, strict=False):
            if token != plain_token:
                break
            errors.append(abs(logprob - plain_logprob))
        rows.append([engine, f"{len(errors)} of {len(expected)}", f"{max(errors):.1e}" if errors else ""])
    print("## Precision\n")
    print_table(
        ["Engine", "Greedy tokens equal to plain generate's", "Largest log-probability difference"], rows
    )


def release(bench):
    makers = [
        lambda engine: chat_case(bench, engine, "1 stream", 1, CHAT),
        lambda engine: chat_case(bench, engine, f"{STREAMS} streams", STREAMS, CHAT),
        lambda engine: extraction_case(bench, engine),
        lambda engine: samples_case(bench, engine),
    ]
    results = bench.measure([make(engine) for make in makers for engine in (OURS, RELEASE)])
    rows = []
    for work in dict.fromkeys(work for _, work in results):
        now, then = results[OURS, work], results[RELEASE, work]
        seconds_now = [result.seconds for result in now]
        seconds_then = [result.seconds for result in then]
        same = all(new.texts == old.texts for new, old in zip(now, then, strict=True))
        speed = ratio(seconds_then, seconds_now)
        rows.append([work, median(seconds_now, ".2f"), median(seconds_then, ".2f"), speed, same])
    print(f"## Against {bench.release}\n")
    print_table(["Work", "Seconds", f"At {bench.release}", "Speed", "Same texts"], rows)


WORKLOADS = {
    workload.__name__: workload
    for workload in (streams, grammar, extraction, samples, first_token, contexts, accuracy, release)
}
