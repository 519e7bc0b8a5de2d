"""The prompts, schemas and grammar of the speed benchmark."""

COUNTRIES = "List the countries of Europe as JSON, with each one's capital and a sentence about it."
COUNTRY = {"name": {"type": "string"}, "capital": {"type": "string"}, "about": {"type": "string"}}
COUNTRIES_SCHEMA = {
    "type": "array",
    "minItems": 30,
    "items": {
        "type": "object",
        "properties": COUNTRY,
        "required": list(COUNTRY),
        "additionalProperties": False,
    },
}

EXTRACT_PERSON = (
    'Extract the person as JSON with the keys "full_name", "home_city", "occupation" and "age_in_years".'
)
FIELDS = {"full_name": "string", "home_city": "string", "occupation": "string", "age_in_years": "integer"}
PERSON_SCHEMA = {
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
QUESTIONS = ("Who is the oldest person here?", "Which city is named first here?")

BIOGRAPHY = 'Invent a person, in the form "Ada Byron was born in London in 1815."'
BIOGRAPHY_GBNF = """
root ::= name " " name " was born in " name " in 1" [0-9] [0-9] [0-9] "."
name ::= [A-Z] [a-z]{2,11}
"""
# The same language, so that no engine is the judge of its own samples.
BIOGRAPHY_REGEX = "{0} {0} was born in {0} in 1[0-9]{{3}}[.]".format("[A-Z][a-z]{2,11}")
