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

# One choice from each makes a question.
ESSAY_PARTS = (
    ("Write an essay about", "Tell a story about", "Write a letter about", "Give a short talk on"),
    (
        "lighthouses",
        "a harvest",
        "glaciers",
        "street markets",
        "an old violin",
        "migrating birds",
        "night trains",
    ),
    (
        "for children.",
        "for a newspaper.",
        "for a friend abroad.",
        "as a historian would.",
        "with some humour.",
    ),
)
PERSON_FACTS = {
    "first": ("Marta", "Ignacio", "Oluwaseun", "Hannah", "Priya", "Tomas", "Mei", "Samuel"),
    "last": ("Kowalczyk", "Ferreyra", "Adeyemi", "Whitcombe", "Raman", "Lindqvist", "Chen", "Okafor"),
    "city": ("Gdansk", "Buenos Aires", "Lagos", "Wellington", "Chennai", "Uppsala", "Taipei", "Denver"),
    "job": ("structural engineer", "pastry chef", "ferry captain", "marine biologist", "nurse", "teacher"),
    "age": range(21, 70),
}
PERSON_SENTENCES = (
    "{first} {last}, a {age}-year-old {job} from {city}, opened the new bridge on Friday.",
    "In {city}, {job} {first} {last}, {age}, has won the national prize again.",
    "At {age}, {first} {last} still works as a {job} at home in {city}.",
    "{city}'s own {first} {last} is a {job}, and turned {age} last week.",
)
