"""Decisions beside transformers' `pipeline("decision")`: python -m benchmarks.decisions"""

import argparse
import csv
import itertools
import json
import math
import statistics
import time
from functools import cache
from pathlib import Path

import transformers

from benchmarks import prompts
from benchmarks.pairing import median, print_table, progress, ratio
from endpoint import EndpointHandler

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
INSTRUCTIONS = {
    "sst2": "What is the sentiment of this movie review?",
    "trec": "What kind of answer does this question ask for?",
}
# The first rows of each set helped to choose our prompt, so they count for no accuracy.
CHOSEN_ON = 36
BATCH = 32
TEXT_TOKENS = 500
# For each question: its type, its instructions and its labels.
TEN_QUESTIONS = [
    ("predicate", "Does the text name a person?", []),
    ("predicate", "Does it mention a city?", []),
    ("predicate", "Is anybody's age given?", []),
    ("predicate", "Is it a complaint?", []),
    ("choice", "Which language is it in?", ["English", "French", "German"]),
    ("choice", "What is it mostly about?", ["people", "sports", "business", "science"]),
    ("choice", "What is its sentiment?", ["negative", "neutral", "positive"]),
    ("choice", "Where would it appear?", ["newspaper", "private letter", "user manual"]),
    ("score", "How formal is it?", ["casual", "neutral", "formal"]),
    ("score", "How urgent is it?", ["low", "medium", "high"]),
]
TAGS = itertools.count(1000)


def ours(handler, texts, questions, **options):
    """For each text, the answers."""
    fields = {"choice": ("choices", "value"), "score": ("levels", "label")}
    asked = []
    for kind, instructions, labels in questions:
        asked.append({"type": kind, "instructions": instructions})
        if labels:
            asked[-1][fields[kind][0]] = [{fields[kind][1]: label} for label in labels]
    return [item["answers"] for [item] in handler({"inputs": texts, "questions": asked, **options})]


def theirs(pipeline, text, questions):
    asked = {}
    for place, (kind, instructions, labels) in enumerate(questions):
        criteria = {"predicate": None, "choice": dict.fromkeys(labels), "score": labels}[kind]
        kind = "noul" if kind == "predicate" else kind
        asked[str(place)] = {"type": kind, "instructions": instructions, "criteria": criteria}
    return list(pipeline({"state": text, "questions": asked}).values())


def percent(answers, rows):
    return 100 * statistics.mean(answer == row["label"] for answer, row in zip(answers, rows, strict=True))


def accuracy(handler, pipeline, model, dataset, args):
    """Theirs and ours on the same rows, and ours on all that were run."""
    with (args.labelled / f"{dataset}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["label"] for row in rows})
    question = [("choice", INSTRUCTIONS[dataset], labels)]
    rows = rows[: args.rows and CHOSEN_ON + args.rows]
    answers = []
    for first in range(0, len(rows), BATCH):
        texts = [row["text"] for row in rows[first : first + BATCH]]
        answers += [answer for [answer] in ours(handler, texts, question)]
        progress(f"{model}, {dataset}: {len(answers)} of {len(rows)}")
    if args.save:
        logprobs = [[math.log(each["probability"]) for each in answer["probabilities"]] for answer in answers]
        saved = {"labels": labels, "truth": [row["label"] for row in rows], "logprobs": logprobs}
        args.save.mkdir(parents=True, exist_ok=True)
        (args.save / f"{Path(model).name}-{dataset}.json").write_text(json.dumps(saved))
    rows, chosen = rows[CHOSEN_ON:], [answer["choice"] for answer in answers[CHOSEN_ON:]]
    compared = rows[: args.pipeline_rows]
    lettered = [theirs(pipeline(), row["text"], question)[0]["choice"] for row in compared]
    if not compared:
        return [0, math.nan, math.nan, len(rows), percent(chosen, rows)]
    same_rows = percent(lettered, compared), percent(chosen[: len(compared)], compared)
    return [len(compared), *same_rows, len(rows), percent(chosen, rows)]


def speed(handler, pipeline, rounds):
    """Seconds for theirs, for ours, and for ours when it has never seen the questions."""
    tokenizer = pipeline.tokenizer
    passage = tokenizer.encode(" ".join(prompts.PASSAGES * 20), add_special_tokens=False)

    def timed(ask):
        # A new number opens the text, so that no cache holds any of it.
        text = tokenizer.decode((tokenizer.encode(f"{next(TAGS)}. ") + passage)[:TEXT_TOKENS])
        start = time.perf_counter()
        ask(text)
        return time.perf_counter() - start

    cases = [
        lambda text: theirs(pipeline, text, TEN_QUESTIONS),
        lambda text: ours(handler, [text], TEN_QUESTIONS),
        lambda text: ours(handler, [text], TEN_QUESTIONS, cache_salt=str(next(TAGS))),
    ]
    for case in cases[:2]:
        case("A warm-up.")
    return list(zip(*([timed(case) for case in cases] for _ in range(rounds)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--labelled", type=Path, default=Path("../shared/labelled"))
    parser.add_argument("--sets", nargs="+", choices=INSTRUCTIONS, default=list(INSTRUCTIONS))
    parser.add_argument("--rows", type=int, help="of each set; all by default")
    parser.add_argument("--pipeline-rows", type=int, help="how many of those the pipeline answers too")
    parser.add_argument("--save", type=Path, help="a folder for each row's log-probabilities")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="of both")
    args = parser.parse_args()
    accuracies, speeds = [], []
    for model in args.models:
        pipeline = cache(
            lambda model=model: transformers.pipeline("decision", model, dtype=args.dtype, device="cpu")
        )
        with EndpointHandler(model, device="cpu", dtype=args.dtype, max_time=3600) as handler:
            for dataset in args.sets if args.only != "speed" else ():
                accuracies.append([model, dataset, *accuracy(handler, pipeline, model, dataset, args)])
                progress(accuracies[-1])
            if args.only != "accuracy":
                plain, known, new = speed(handler, pipeline(), args.rounds)
                seconds = [median(each, ".2f") for each in (plain, known, new)]
                speeds.append([model, *seconds[:2], ratio(plain, known), seconds[2], ratio(plain, new)])
    if accuracies:
        means = [statistics.mean(column) for column in list(zip(*accuracies, strict=True))[2:]]
        rows = [*accuracies, ["Mean", "", "", *means[1:3], "", means[4]]]
        print_table(
            ["Model", "Set", "Rows", "Pipeline, %", "Ours, %", "All rows", "Ours on all, %"],
            [[f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows],
        )
    if speeds:
        print_table(
            ["Model", "Pipeline, s", "Ours, s", "Speed-up", "Ours, new questions, s", "Speed-up"], speeds
        )


if __name__ == "__main__":
    main()
