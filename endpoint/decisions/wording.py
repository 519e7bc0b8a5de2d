"""How any chat model is asked a question. The input comes first, so that all questions share its prefill."""

from collections import Counter
from collections.abc import Mapping, Sequence

from endpoint.decisions.content import text_of
from endpoint.request import Question
from endpoint.request.questions import parse_questions

# The reply is begun for the model, which would otherwise often open with a sentence.
OPENING = "Answer:"
# Inputs that say nothing. What a model answers to them is its prior (Zhao et al. 2021).
EMPTY_INPUTS = ("", "N/A")
_ALSO = {True: ("Yes", "true"), False: ("No", "false")}


def messages_for(text: str, question: Mapping[str, object]) -> list[dict[str, str]]:
    """The chat that asks a question about a text, to train on. A space and the label continue its reply."""
    asked, _ = worded(*parse_questions([question]))
    return [{"role": "user", "content": user_turn(text, asked)}, {"role": "assistant", "content": OPENING}]


def user_turn(text: str, question: str) -> str:
    return f'Text: "{text}"\n\n{question}'


def worded(question: Question) -> tuple[str, list[list[str]]]:
    """The question's text, and the ways in which a reply may write each label."""
    names, descriptions = _names(question)
    options = [
        f"{name} ({about})" if about else name for name, about in zip(names, descriptions, strict=True)
    ]
    if question.kind == "predicate":
        request = f"{options[0]} or {options[1]}?"
    else:
        request = f"Answer with one of: {', '.join(options)}."
    text = f"{text_of(question.instructions).strip()} {request}".lstrip()
    return text, _ways(names, question.labels)


def _names(question: Question) -> tuple[list[str], list[str]]:
    """What the model is to answer for each label, and what it is told about that."""
    descriptions = [text_of(description).strip() for description in question.descriptions]
    if question.kind == "predicate":
        return ["Yes", "No"], descriptions
    names = [text_of(label).strip() for label in question.labels]
    if question.kind == "score" and not any(names):
        names, descriptions = descriptions, names
    if all(names) and len(set(names)) == len(names):
        return names, descriptions
    # These labels cannot be told apart by their text, as the string "true" cannot from the boolean.
    shown = [text_of([label])[1:-1] for label in question.labels] if question.kind == "choice" else names
    about = [": ".join(filter(None, pair)) for pair in zip(shown, descriptions, strict=True)]
    return [str(number) for number in range(1, len(names) + 1)], about


def _ways(names: Sequence[str], labels: Sequence[str | bool]) -> list[list[str]]:
    """Models capitalize as they like. A way that two labels would share counts only for one that is it."""
    variants = []
    for name, label in zip(names, labels, strict=True):
        words = (name, *_ALSO[label]) if isinstance(label, bool) else (name,)
        variants.append({way for word in words for way in (word, word.lower(), word[0].upper() + word[1:])})
    uses = Counter(way for ways in variants for way in ways)
    return [
        [name, *sorted(way for way in ways if uses[way] == 1 and way != name)]
        for name, ways in zip(names, variants, strict=True)
    ]
