"""A trained model's quotes are the ones that it meant."""

import json

import pytest

from endpoint import EndpointHandler
from tests.test_quotes import LIST, OR_NULL, QUOTE, grammar, record

CASES = [
    (
        "hi, i'm tom baker from leeds. my laptop won't turn on since monday.",
        "Give the customer's name, city and email as JSON.",
        record(name=QUOTE, city=OR_NULL, email=OR_NULL),
        {"name": "tom baker", "city": "leeds", "email": None},
    ),
    (
        "SHIP TO: MARTA KOWALCZYK\nThe order of two oak chairs ships on March 15, 2024.",
        "Give the customer's full name, and the date as YYYY-MM-DD, as JSON.",
        record(name=QUOTE, date=OR_NULL),
        {"name": "MARTA KOWALCZYK", "date": "March 15, 2024"},
    ),
    (
        "But the breakfast was cold and\nthe staff were rude.",
        "Copy this sentence, as JSON with the key sentence.",
        record(sentence=QUOTE),
        {"sentence": "But the breakfast was cold and\nthe staff were rude."},
    ),
    (
        "Zoë Müller met Jean-Luc Picard in São Paulo, and later phoned Dr. O'Neil.",
        "List the people as JSON with the key people.",
        record(people=LIST),
        {"people": ["Zoë Müller", "Jean-Luc Picard", "Dr. O'Neil"]},
    ),
    (
        "张伟昨天从上海飞到了北京。",
        "Give the person's name and the destination as JSON.",
        record(name=QUOTE, destination=QUOTE),
        {"name": "张伟", "destination": "北京"},
    ),
]


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def handler(request):
    with EndpointHandler(request.param, device="cpu", max_time=900) as handler:
        yield handler


@pytest.mark.parametrize(("source", "task", "schema", "meant"), CASES, ids=range(len(CASES)))
def test_a_quote_is_what_the_model_meant(handler, source, task, schema, meant):
    options = {"grammar": grammar(schema), "quote_from": source, "temperature": 0, "max_new_tokens": 80}
    (item,) = handler({"inputs": f"{source}\n\n{task}", "parameters": options})
    assert json.loads(item["generated_text"]) == meant
