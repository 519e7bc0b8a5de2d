"""How each family of models marks a thought. To add a family, add a row to `STYLES`."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtStyle:
    name: str
    opener: str
    closer: str
    # What we write to close a thought, unless the chat template shows its own way.
    closing: str
    # Where the answer is a message of its own: what starts such a message, and the header of an answer.
    new_message: str = ""
    header: str = ""


STYLES = (
    ThoughtStyle(
        "harmony",
        opener="<|channel|>analysis<|message|>",
        closer="<|end|>",
        closing="<|end|>",
        new_message="<|start|>assistant",
        header="<|channel|>final<|message|>",
    ),
    ThoughtStyle("gemma4", opener="<|channel>thought", closer="<channel|>", closing="\n<channel|>"),
    ThoughtStyle("mistral", opener="[THINK]", closer="[/THINK]", closing="[/THINK]"),
    ThoughtStyle("seed", opener="<seed:think>", closer="</seed:think>", closing="</seed:think>"),
    ThoughtStyle("think", opener="<think>", closer="</think>", closing="\n</think>\n\n"),
)


def style_in_template(template: str) -> ThoughtStyle | None:
    for style in STYLES:
        # Other families end their turns with harmony's closer, and its templates may leave thoughts out.
        signs = ("<|channel|>",) if style.header else (style.opener, style.closer)
        if any(sign in template for sign in signs):
            return style
    return None


def style_in_vocabulary(added_tokens: Collection[str]) -> ThoughtStyle | None:
    """A fine-tune may think although its template says nothing of it."""
    for style in STYLES:
        if style.opener in added_tokens and style.closer in added_tokens:
            return style
    return None
