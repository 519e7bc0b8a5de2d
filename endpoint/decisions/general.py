"""The queries of a model that was not trained for decisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from endpoint.decisions.content import text_of, with_images
from endpoint.decisions.scoring import Query, Spelling, Tokens
from endpoint.decisions.wording import OPENING, user_turn, worded
from endpoint.decoding.tokens import TokenMask, common_length
from endpoint.errors import RequestError
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.probabilities.words import WordBreaks, last_kind
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.reasoning.policy import Reasoning
from endpoint.request import Image, Message, Question, Request, State
from endpoint.values import shown

# Enough for the labels of the largest request, which the next row of a batch will ask about again.
_REMEMBERED_SPELLINGS = 32_768


class GeneralQueries:
    """Thread-safe."""

    def __init__(self, prompter: Prompter, vocabulary: Vocabulary, is_encoder_decoder: bool) -> None:
        self._prompter = prompter
        self._vocabulary = vocabulary
        self._reasoning = Reasoning(prompter)
        self._is_encoder_decoder = is_encoder_decoder
        self._opening = prompter.spell(OPENING)
        self._label_tokens = lru_cache(_REMEMBERED_SPELLINGS)(self._spell)

    def queries(
        self, request: Request, system: Sequence[Message], state: State, questions: Sequence[Question]
    ) -> Iterator[Query]:
        """An input may be long, or have images. So it is encoded once, and each question's end put on it."""
        text = text_of(state.value)

        def prompt(text: str, question: str, images: dict[str, Image]) -> Prompt:
            return self._prompt(request, system, with_images(user_turn(text, question), images))

        without_question = prompt("x", "\x00", {}).ids
        whole: Prompt | None = None
        head: Tokens = ()
        head_ends_at = 0
        for question in questions:
            asked, ways = worded(question)
            spellings = self._spellings(ways)
            if any(name in asked for name in question.images):
                yield Query(prompt(text, asked, {**state.images, **question.images}), spellings)
                continue
            short = prompt("x", asked, {}).ids
            if whole is not None and short[:head_ends_at] == without_question[:head_ends_at]:
                yield Query(replace(whole, ids=head + short[head_ends_at:]), spellings)
                continue
            own = prompt(text, asked, dict(state.images))
            cut = common_length(short, without_question)
            if short[cut:] and own.ids[own.media_end :][cut - len(short) :] == short[cut:]:
                whole, head, head_ends_at = own, own.ids[: cut - len(short)], cut
            yield Query(own, spellings)

    def is_chat(self, request: Request) -> bool:
        return self._prompter.messages(Request("", template=request.template)) is not None

    def _prompt(self, request: Request, system: Sequence[Message], parts: Sequence[str | Image]) -> Prompt:
        plain = Request("", chat_template_kwargs=request.chat_template_kwargs, enable_thinking=False)
        if not self.is_chat(request):
            text = "".join(part if isinstance(part, str) else "<image>" for part in parts)
            text = "\n\n".join([*(message["content"] for message in system), f"{text}\n{OPENING}"])
            images = tuple(part for part in parts if isinstance(part, Image))
            return self._prompter.build(replace(plain, prompt=text, images=images, template="raw"))
        prompt = self._prompter.build(
            replace(plain, prompt=(*system, {"role": "user", "content": tuple(parts)}))
        )
        if self._is_encoder_decoder:
            return prompt
        # A template may end in "Assistant:", where a reply starts with a space.
        opening = self._prompter.spell(f" {OPENING}") if prompt.text.endswith(":") else self._opening
        return replace(prompt, ids=prompt.ids + self._reasoning.skipping(prompt) + opening)

    def _spell(self, label: str) -> Tokens:
        label = self._prompter.encoder.escape(label)
        tokens = self._prompter.spell(f"{OPENING} {label}")
        if tokens[: len(self._opening)] == self._opening:
            return tokens[len(self._opening) :]
        return self._prompter.spell(f" {label}")

    def _spellings(self, ways: Sequence[Sequence[str]]) -> list[Spelling]:
        spelled: dict[Tokens, tuple[int, str]] = {}
        for label, texts in enumerate(ways):
            for text in texts:
                spelled.setdefault(self._label_tokens(text), (label, text))
        if lost := set(range(len(ways))) - {label for tokens, (label, _) in spelled.items() if tokens}:
            reason = (
                f"the label {shown(ways[min(lost)][0])} has no tokens of its own in the model's tokenizer"
            )
            raise RequestError("questions", f"{reason}; spell it differently")
        going_on: dict[Tokens, set[int]] = {}
        for tokens in spelled:
            for length in range(1, len(tokens)):
                if tokens[:length] in spelled:
                    going_on.setdefault(tokens[:length], set()).add(tokens[length])
        return [
            Spelling(label, tokens, self._endings(text, going_on.get(tokens, set())))
            for tokens, (label, text) in spelled.items()
        ]

    def _endings(self, text: str, going_on: set[int]) -> TokenMask | None:
        """Many tokenizers write a number digit by digit, so that the 1 of 10 is the token of the label 1."""
        kind = last_kind(text)
        if not going_on and kind != "0":
            return None
        breaks, undecided = WordBreaks.of(self._vocabulary).after(kind)
        return breaks.including(undecided).without(going_on)
