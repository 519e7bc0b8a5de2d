"""What a prompt and a request mean for the thought: whether there is one, and how long it may be."""

import re
from dataclasses import dataclass, replace

from endpoint.decoding.task import Task
from endpoint.decoding.tokens import EMPTY_PATH
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.prompt.variables import asks_to_think
from endpoint.reasoning.room import default_budget
from endpoint.reasoning.stages import Stage
from endpoint.reasoning.styles import ThoughtStyle, style_in_template, style_in_vocabulary
from endpoint.request import Request

_PROBE_THOUGHT = "Qx7thought"
_PROBE_ANSWER = "Qx7answer"
_RULED_OUT = -100.0


@dataclass(frozen=True)
class ThoughtPlan:
    style: ThoughtStyle
    # Where the prompt leaves the model.
    stage: Stage
    # The thought is closed after this many tokens. None if it is the model's to close.
    budget: int | None
    # The tokens that close a thought for the model, and those that lead from a closed one to the answer.
    closing: tuple[int, ...]
    bridge: tuple[int, ...]
    # The tokens before an answer that no thought precedes.
    header: tuple[int, ...]
    # One thought serves all samples, because they are not independent of each other.
    shared: bool
    # The text of the reply includes the thought.
    whole_text: bool
    # The token that opens a thought, if an answer under a grammar must be kept from writing it.
    banned: int | None = None

    def for_answer(self, task: Task) -> Task:
        if self.banned is None:
            return task
        bias = dict(task.sampling.logit_bias) | {self.banned: _RULED_OUT}
        return replace(task, sampling=replace(task.sampling, logit_bias=tuple(bias.items())))


class Reasoning:
    """What a model's template and tokenizer say about thinking. Thread-safe."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        shown = style_in_template(prompter.template_source)
        # The template shows that the model thinks. Tokens alone show only that it may.
        self._in_template = shown is not None
        self.style = shown or style_in_vocabulary(prompter.encoder.added)
        if self.style is not None:
            self._opener = prompter.spell(self.style.opener)
            self._closing = prompter.spell(self._closing_text(self.style))
            self._new_message = prompter.spell(self.style.new_message)
            self._header = prompter.spell(self.style.header)

    def applies_to(self, request: Request) -> bool:
        if self.style is None or request.forced_prefix or request.ignores_thought:
            return False
        # A grammar that spells out the end of a thought was written for the whole reply.
        constraint = request.constraint
        if constraint is None or constraint.kind not in ("ebnf", "regex"):
            return True
        # A regex has to escape some characters of a marker, as in \[/THINK\].
        return self.style.closer not in constraint.source.replace("\\", "")

    def plan(
        self, request: Request, prompt: Prompt, task: Task, writes_header: bool
    ) -> tuple[Task, ThoughtPlan | None]:
        """The task with what we write before any token is drawn, and how a thought is drawn if one may be.

        With `writes_header`, the task's grammar begins with the header of the answer's message.
        """
        style = self.style
        assert style is not None
        stage = _stage_after(prompt, style)
        whole_text = task.grammar is None and not request.answer_only
        if stage is Stage.ANSWER or (stage is Stage.GAP and whole_text) or not task.max_new_tokens:
            return task, None
        header = () if writes_header else self._header
        bridge = self._new_message + header
        # Some models write a line break before the opener.
        markup = 1 + len(self._opener) + len(self._closing) + len(bridge)
        budget = self._budget(request, task, markup)
        if budget == 0 and stage is Stage.THINKING:
            return replace(task, start=EMPTY_PATH.then(*self._closing, *bridge)), None
        if budget == 0 and style.header:
            return replace(task, start=EMPTY_PATH.then(*header)), None
        if whole_text and budget is None:
            if task.distinct:
                return task, None  # Here it is the whole texts that must differ.
            # The caller reads the channels, so the model chooses them: after a thought it may call a tool.
            header = bridge = ()
        plan = ThoughtPlan(
            style=style,
            stage=stage,
            budget=budget,
            closing=self._closing,
            bridge=bridge,
            header=header,
            shared=task.alignment != "mask" or task.distinct or request.probabilities,
            whole_text=whole_text,
        )
        # A sample that passed up the thought must not then write one into an answer that allows any text.
        could_leak = task.grammar is not None and task.grammar.matcher().allows_text(style.opener.encode())
        if could_leak and self._in_template and stage is Stage.OPENING and not plan.shared:
            plan = replace(plan, banned=self._opener[0] if len(self._opener) == 1 else None)
        return task, plan

    def skipping(self, prompt: Prompt) -> tuple[int, ...]:
        """The tokens that lead from the prompt to where an answer begins, with no thought between."""
        style = self.style
        if style is None or not self._in_template:
            return ()
        stage = _stage_after(prompt, style)
        if stage is Stage.THINKING:
            return (*self._closing, *self._new_message, *self._header)
        if stage is Stage.GAP:
            return self._prompter.spell(self._closing_text(style).partition(style.closer)[2])
        return self._header if stage is Stage.OPENING else ()

    def _budget(self, request: Request, task: Task, markup: int) -> int | None:
        if asks_to_think(request) is False:
            return 0
        asked = request.max_reasoning_tokens
        if task.grammar is None:
            return asked
        if asked is not None and asked + markup < task.max_new_tokens:
            return asked
        return max(0, default_budget(task, request.constraint) - markup)

    def _closing_text(self, style: ThoughtStyle) -> str:
        """What the template writes between a thought and its answer."""
        reply = {"role": "assistant", "content": _PROBE_ANSWER, "reasoning_content": _PROBE_THOUGHT}
        chat = [{"role": "user", "content": "Hi"}, reply]
        text = self._prompter.trial(chat, enable_thinking=True)
        between = text.partition(_PROBE_THOUGHT)[2].partition(_PROBE_ANSWER)[0]
        if between.strip() == style.closer:
            return between
        # SmolLM3's leaves thoughts out, but writes an empty one when thinking is off.
        empty = rf"{re.escape(style.opener)}\s*?(\n?{re.escape(style.closer)}\s+){_PROBE_ANSWER}"
        found = re.search(empty, self._prompter.trial(chat, enable_thinking=False))
        return found[1] if found else style.closing


def _stage_after(prompt: Prompt, style: ThoughtStyle) -> Stage:
    # Only the assistant's own turn counts, as a user may write the tags too.
    prefill = prompt.prefill or ""
    if prefill.rfind(style.opener) > prefill.rfind(style.closer):
        return Stage.THINKING
    if prompt.text.rstrip().endswith(style.opener):
        return Stage.THINKING
    if style.header:
        return Stage.OPENING if prompt.text.endswith(style.new_message) else Stage.ANSWER
    if prompt.text.endswith(style.closer):
        return Stage.GAP
    if prefill.strip() or prompt.text.rstrip().endswith(style.closer):
        return Stage.ANSWER
    return Stage.OPENING
