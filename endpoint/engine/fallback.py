"""Serving one path at a time through `model.generate`, for models that the pool cannot serve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from endpoint.decoding.protocol import Path
from endpoint.engine.job import Job
from endpoint.model.loaded import LoadedModel
from endpoint.runners.stock.runner import on_device, unwrapped

# A static cache is allocated for this many tokens. A longer sample goes on in a new call.
_TOKENS_PER_CALL = 1024


class Fallback:
    width, overlaps = 1, False

    def __init__(self, loaded: LoadedModel, reason: str) -> None:
        self._loaded, self._reason = loaded, reason
        self.context_length = loaded.context_length
        self._passes = 0
        model = unwrapped(loaded.model)
        own, self._seq2seq = model.generation_config, model.config.is_encoder_decoder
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
        if job := next((job for job in jobs if job.pending), None):
            try:
                self._generate(job, job.pending[0], between_tokens)
            except Exception as error:
                job.fail(error)

    def release(self, job: Job) -> None:
        """Nothing outlives a call."""

    def info(self) -> dict[str, Any]:
        return {"engine": "generate", "engine_reason": self._reason, "compile": "off"}

    def stats(self) -> dict[str, int]:
        return {"slots_total": 0, "slots_used": 0, "forward_passes": self._passes}

    def _generate(self, job: Job, path: Path, between_tokens: Callable[[], None]) -> None:
        """Feeds the job logits for as long as the next path it wants continues this one."""
        over = False

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            nonlocal path, over
            if not over:
                self._passes += 1
                if path in job.pending:
                    job.answer(path, logits[0].float().cpu().numpy().copy())
                between_tokens()
                while not job.done and not job.pending and job.wanted == [path]:
                    job.advance()
                    between_tokens()
                ahead = next((p for p in job.pending if len(p) > len(path) and p[: len(path)] == path), None)
                path, over = (path, True) if ahead is None else (ahead[: len(path) + 1], False)
            forced = torch.full_like(logits, -torch.inf)
            forced[:, 0 if over else path[-1]] = 0
            return forced

        def stop(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            return torch.full((1,), over, device=ids.device)

        with self._loaded.adapters.applied([job.adapter]):
            self._loaded.model.generate(
                **self._inputs(job, path),
                max_new_tokens=max(
                    1, min(_TOKENS_PER_CALL, self.context_length - len(job.prompt.ids) - len(path))
                ),
                do_sample=False,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([stop]),
            )

    def _inputs(self, job: Job, path: Path) -> dict[str, Tensor]:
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
