"""Serving one path at a time through `model.generate`, for models that the pool cannot serve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from endpoint.decoding.questions import ScorePrompt
from endpoint.decoding.tokens import TokenPath
from endpoint.engine import scoring
from endpoint.engine.job import Job, not_finite
from endpoint.engine.sampler import HostSampler
from endpoint.model.loaded import LoadedModel
from endpoint.runners.check import plain_logits
from endpoint.runners.forward import on_device, unwrapped
from endpoint.runners.runner import layer_info

# A static cache is allocated for this many tokens. A longer sample goes on in a new call.
_TOKENS_PER_CALL = 1024


class Fallback:
    width = 1
    overlaps = False

    def __init__(self, loaded: LoadedModel, reason: str) -> None:
        self._loaded = loaded
        self._reason = reason
        self._sampler = HostSampler()
        self.context_length = loaded.context_length
        self._passes = 0
        model = unwrapped(loaded.model)
        own = model.generation_config
        self._seq2seq = model.config.is_encoder_decoder
        self._decoder_start = (
            own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
        )
        # The decoders want raw logits and end samples themselves, so the checkpoint's options must go.
        model.generation_config = GenerationConfig(
            pad_token_id=0,
            decoder_start_token_id=self._decoder_start,
            cache_implementation=own.cache_implementation,
            disable_compile=True,
        )
        if loaded.model is not model:
            loaded.model.generation_config = model.generation_config

    def step(self, jobs: list[Job], between_tokens: Callable[[], None]) -> None:
        for job in jobs:
            try:
                if not job.missing:
                    self._take_turn(job)
                elif isinstance(question := job.wanted[job.missing[0]], ScorePrompt):
                    self._score_prompt(job, question)
                else:
                    self._generate(job, question.path, between_tokens)
            except Exception as error:
                job.fail(error)

    def release(self, job: Job) -> None:
        """Nothing outlives a call."""

    def drop_prefixes(self, adapter: str) -> None:
        """Nothing is cached."""

    def adapters_changed(self) -> None:
        """Each call reads the model as it is."""

    def info(self) -> dict[str, Any]:
        why = "the model runs through generate"
        paths: dict[str, Any] = {"compile": "off", "triton": f"off: {why}", "sampler": f"host: {why}"}
        paths |= layer_info(self._loaded, on_triton=False)
        return {"engine": "generate", "engine_reason": self._reason, **paths}

    def stats(self) -> dict[str, int]:
        return {"slots_total": 0, "slots_used": 0, "forward_passes": self._passes}

    def _take_turn(self, job: Job) -> None:
        self._sampler.answer(job.asked())
        job.take_turn()

    def _score_prompt(self, job: Job, question: ScorePrompt) -> None:
        ids = list(job.prompt.ids)
        logits = plain_logits(self._loaded, ids, job.adapter, dict(job.prompt.media))
        rows = self._sampler.rows(logits.float())
        asked = scoring.ask_about_chunk(question, ids, len(ids), rows)
        if not all(self._sampler.answer(asked, rows)):
            raise not_finite()
        scoring.add_chunk(question, asked)
        question.answer = question.so_far
        job.take_turn()

    def _generate(self, job: Job, path: TokenPath, between_tokens: Callable[[], None]) -> None:
        """Feeds the job logits for as long as the next path it wants continues this one."""
        over = False

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            nonlocal path, over
            if not over:
                self._passes += 1
                if path in job.missing:
                    if not logits.max().isfinite():
                        raise not_finite()
                    job.receive(path, logits[0].float().cpu().numpy().copy())
                between_tokens()
                while not job.missing and list(job.wanted) == [path]:
                    self._take_turn(job)
                    between_tokens()
                longer = (wanted for wanted in job.missing if len(wanted) > len(path))
                ahead = next((wanted for wanted in longer if wanted.prefix(len(path)) == path), None)
                if ahead is None:
                    over = True
                else:
                    path = ahead.prefix(len(path) + 1)
            forced = torch.full_like(logits, -torch.inf)
            forced[:, 0 if over else path.last] = 0
            return forced

        def stop(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            return torch.full((1,), over, device=ids.device)

        with self._loaded.adapters.applied([job.adapter]):
            self._loaded.model.generate(
                **self._inputs(job, tuple(path)),
                max_new_tokens=max(
                    1, min(_TOKENS_PER_CALL, self.context_length - len(job.prompt.ids) - len(path))
                ),
                do_sample=False,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([stop]),
            )

    def _inputs(self, job: Job, path: tuple[int, ...]) -> dict[str, Tensor]:
        inputs, device = on_device(self._loaded, job.prompt.media), self._loaded.device
        if self._seq2seq:
            inputs["decoder_input_ids"] = torch.tensor([[self._decoder_start, *path]], device=device)
            path = ()
        for name, tensor in inputs.items():
            # These have an entry for each token, and generated tokens are text.
            if name.endswith("type_ids"):
                inputs[name] = torch.nn.functional.pad(tensor, (0, len(path)))
            elif name == "cross_attention_mask":
                inputs[name] = torch.cat([tensor, *[tensor[:, -1:]] * len(path)], dim=1)
        ids = torch.tensor([job.prompt.ids + path], device=device)
        return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
