"""A decision template, which writes `<|mark|>` where an answer is read, and `<|split|>` between tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2.meta
from transformers.utils.chat_template_utils import _compile_jinja_template

from endpoint.errors import RequestError
from endpoint.prompt.escaping import hidden
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.request import Image

_MARK = "<|mark|>"
_SENTINEL = re.compile(r"<\|(?:mark|split)\|>")


class MarkedTemplate:
    """Thread-safe."""

    def __init__(self, prompter: Prompter, source: str, escapes: bool) -> None:
        """Without `escapes`, the template itself keeps a caller's control tokens from counting."""
        self._prompter = prompter
        self._source = source
        self._escapes = escapes
        try:
            syntax = _compile_jinja_template(source).environment.parse(source)
        except jinja2.TemplateError as error:
            raise RequestError("questions", f"the model's decision template is not valid: {error}") from None
        self.variables = jinja2.meta.find_undeclared_variables(syntax)
        # The sentinels are no tokens of ours. A control token that leaves its neighbours as they are stands
        # in for them while the text is encoded, and is then taken out.
        tokenizer = prompter.encoder.tokenizer
        candidates = [
            (token != tokenizer.eos_token_id, token, added.content)
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special and not (added.lstrip or added.rstrip or added.normalized or added.single_word)
        ]
        _, self._stand_in, self._name = min(
            candidates, default=(0, tokenizer.eos_token_id, tokenizer.eos_token)
        )

    def prompts(
        self, variables: Mapping[str, Any], split: Callable[[str], Sequence[str | Image]]
    ) -> list[Prompt]:
        """The prompt up to each mark, or all of it if there is none. `split` finds the images in a string."""
        images: list[Image] = []

        def shaped(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {self._text(key): shaped(part) for key, part in value.items()}
            if isinstance(value, list):
                return [shaped(part) for part in value]
            if not isinstance(value, str):
                return value
            parts = split(value)
            if all(isinstance(part, str) for part in parts):
                return self._text(value)
            images.extend(part for part in parts if isinstance(part, Image))
            return [
                {"type": "text", "text": self._text(part)} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ]

        used = {name: shaped(value) for name, value in variables.items() if name in self.variables}
        try:
            text = self._prompter.encoder.tokenizer.apply_chat_template(
                [{"role": "user", "content": ""}],
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
                **used,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            reason = f"the model's decision template refused them: {str(error)[:300]}"
            raise RequestError("questions", reason) from None
        return self._cut_at_marks(text, images)

    def _text(self, text: str) -> str:
        if self._escapes:
            return _SENTINEL.sub(lambda found: hidden(found[0]), self._prompter.encoder.escape(text))
        while _SENTINEL.search(text):
            text = _SENTINEL.sub("", text)
        return text

    def _cut_at_marks(self, text: str, images: Sequence[Image]) -> list[Prompt]:
        written = iter(re.findall(f"{_SENTINEL.pattern}|{re.escape(self._name)}", text))
        prompt = self._prompter.encode(_SENTINEL.sub(lambda _: self._name, text), images)
        kept: list[int] = []
        marks = []
        for place, token in enumerate(prompt.ids):
            name = next(written, "") if token == self._stand_in else ""
            if name == _MARK:
                marks.append(len(kept))
            elif not _SENTINEL.match(name):
                kept.append(place)
        prompt = prompt.only(kept)
        if marks and marks[0] < max(prompt.media_end, 1):
            raise RequestError("questions", "the model's decision template reads an answer before its input")
        return [replace(prompt, ids=prompt.ids[:mark]) for mark in marks] or [prompt]
