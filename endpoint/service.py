"""The one way in: check a request, give it to the engine, and pass its events on."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

import endpoint
from endpoint.decoding.aligned.store import Setup, TrieStore, describe_setup
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import Steps, TimeUp
from endpoint.decoding.sample import scored
from endpoint.engine.batching import Batching
from endpoint.engine.build import build_backend
from endpoint.engine.job import Job
from endpoint.engine.loop import Engine
from endpoint.engine.scoring import score_prompt
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Failed, Scored, Started
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.spelling import ids_by_piece
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.model.loaded import LoadedModel
from endpoint.model.weights import load_model
from endpoint.prepare import Capacity, Prepared, Preparer
from endpoint.prompt.prompt import Prompter
from endpoint.request import Request
from endpoint.runners.cpu.linear import pack_linear_layers
from endpoint.settings import VALIDATION_WORKERS, Settings
from endpoint.tools import ToolUse

log = logging.getLogger(__name__)


def _load(path: str, settings: Settings) -> tuple[LoadedModel, int]:
    """The model, and how many of its layers were packed.

    Loaded on a thread that then ends. OpenMP keeps workers for each thread that has used it, and idle ones
    beyond the number of cores slow every step of the model thread.
    """
    result: Future[tuple[LoadedModel, int]] = Future()

    def load() -> None:
        try:
            loaded = load_model(path, settings)
            packs = settings.packed_weights and loaded.device.type == "cpu" and loaded.dtype == torch.float32
            result.set_result((loaded, pack_linear_layers(loaded.model, settings.native) if packs else 0))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=load, name="load", daemon=True).start()
    return result.result()


class Service:
    def __init__(self, path: str, settings: Settings) -> None:
        self.settings = settings
        self.loaded, self._packed_layers = _load(path, settings)
        loaded = self.loaded
        self.prompter = Prompter(loaded.tokenizer, loaded.processor, loaded.model.config, settings)
        self.vocabulary = Vocabulary(loaded.tokenizer, loaded.vocab_size, loaded.end_tokens)
        self.grammars = GrammarCache(self.vocabulary, settings)
        ids_by_piece(self.vocabulary)  # Built now, or the first request to need it would stall the others.
        self.tool_use = ToolUse(self.prompter, self.vocabulary, settings)
        self.tries = TrieStore(int(settings.trie_cache_mb * 2**20))
        pictured = self.prompter.probe()
        self._engine = Engine(
            lambda: build_backend(loaded, settings, pictured), loaded.device, settings.max_queue
        )
        longest = self._engine.backend.context_length
        self.context_length = min(longest, settings.max_total_tokens or longest)
        # How many requests run at once.
        self.width = self._engine.backend.width
        capacity = Capacity(
            context_length=self.context_length,
            width=self.width,
            slots=self._engine.backend.stats()["slots_total"],
            overlaps=self._engine.backend.overlaps,
        )
        self.preparer = Preparer(loaded, settings, self.vocabulary, self.grammars, self.tool_use, capacity)

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    def start(
        self, requests: Sequence[Request], deliver: Callable[[Event], None], trie: Trie | None = None
    ) -> Callable[[], None]:
        """Checks every request, starts them all, and returns a function that cancels them.

        `deliver` runs on the model thread and must not block. `trie` replaces the kept or fresh one.
        """
        if len(requests) > self.settings.max_inputs:
            reason = f"a batch of {len(requests)} is over the limit of {self.settings.max_inputs}"
            raise RequestError("inputs", f"{reason}; split it or raise max_inputs")
        prepared = [self.preparer.prepare(request) for request in requests]
        jobs = [self._job(item, entry, deliver, trie) for item, entry in enumerate(prepared)]
        self._engine.submit(jobs)

        def cancel() -> None:
            for job in jobs:
                job.cancelled = True

        return cancel

    def stream(self, requests: Sequence[Request], owner: object = None) -> Generator[Event, None, None]:
        """Refuses a bad request at once, not at the first event. Closing or dropping it cancels.

        The stream keeps `owner` alive until it ends.
        """

        def events(owner: object) -> Generator[Any, None, None]:
            inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
            cancel = self.start(requests, inbox.put)
            unfinished = len(requests)
            try:
                yield None
                while unfinished:
                    event = inbox.get()
                    unfinished -= isinstance(event, Ended | Failed)
                    yield event
            finally:
                cancel()

        # A generator that has not started ignores `close`, so this one is run up to its first yield.
        started = events(owner)
        next(started)
        return started

    def setup_of(self, request: Request) -> Setup:
        """Everything that the distribution of this request's samples depends on."""
        prepared = self.preparer.prepare(request)
        if prepared.task.alignment == "mask":
            raise RequestError("alignment", "mask learns nothing that could be kept; use asap, exact or smc")
        return self._setup(prepared)

    def info(self) -> dict[str, Any]:
        return {
            "model_id": self.settings.served_name or self.loaded.name,
            "version": endpoint.__version__,
            **self.loaded.facts,
            "adapters": list(self.loaded.adapters.names),
            "default_adapter": self.loaded.adapters.default,
            "takes_images": self.loaded.processor is not None,
            **self._engine.backend.info(),
            "packed_layers": self._packed_layers,
            "max_input_tokens": self.context_length - 1,
            "max_total_tokens": self.context_length,
            # The rest of TGI's /info, which its clients read.
            "model_pipeline_tag": "image-text-to-text" if self.loaded.processor else "text-generation",
            "max_concurrent_requests": self.settings.max_batch_size + self.settings.max_queue,
            "max_best_of": self.settings.max_n,
            "max_stop_sequences": self.settings.max_stop_strings,
            "max_client_batch_size": self.settings.max_inputs,
            "validation_workers": VALIDATION_WORKERS,
            "router": "grammar-endpoint",
            "sha": None,
            "docker_label": None,
            "stats": self.stats(),
        }

    def stats(self) -> dict[str, int]:
        return self._engine.stats() | {"tries": len(self.tries), "trie_bytes": self.tries.size}

    def reset_alignment(self) -> None:
        self.tries.reset()

    def close(self) -> None:
        self._engine.close()

    def _setup(self, prepared: Prepared) -> Setup:
        constraint = prepared.request.constraint
        assert constraint is not None
        return describe_setup(
            prepared.task,
            model=self.loaded.fingerprints[prepared.adapter],
            adapter=prepared.adapter,
            images=prepared.prompt.media_digest,
            grammar=(constraint.kind, constraint.source, self.settings.json_whitespace),
        )

    def _job(self, item: int, prepared: Prepared, deliver: Callable[[Event], None], trie: Trie | None) -> Job:
        request = prepared.request
        seconds = request.max_time or min(self.settings.max_time, self.settings.max_time_limit)
        task = replace(prepared.task, deadline=time.monotonic() + seconds)
        learning: AbstractContextManager[Trie | None] = nullcontext(
            None if task.alignment == "mask" else trie
        )
        if task.alignment != "mask" and trie is None:
            # A seed must repeat, and `distinct` prunes what it has drawn.
            learning = self.tries.use(
                None if request.seed is not None or task.distinct else self._setup(prepared)
            )

        def emit(event: Event) -> None:
            try:
                for translated in [event] if isinstance(event, Failed) else prepared.translate(event):
                    deliver(replace(translated, item=item) if item else translated)
            except Exception:
                if not isinstance(event, Failed):
                    raise
                log.exception("a failure could not be delivered")

        def decoder() -> Steps:
            prefill: tuple[Scored, ...] = ()
            if request.prompt_logprobs and time.monotonic() < task.deadline:
                pooled = isinstance(self._engine.backend, Batching)
                # The engine throws again at its next step, and then the samples are ended.
                with suppress(TimeUp):
                    logprobs = yield from score_prompt(
                        self.loaded, prepared.prompt, prepared.adapter, pooled=pooled
                    )
                    prefill = tuple(scored(task, *pair) for pair in zip(task.prompt, logprobs, strict=True))
            seed = task.seed if task.sampling.do_sample else None
            warnings = task.grammar.warnings if task.grammar else ()
            emit(
                Started(
                    prompt_tokens=len(task.prompt),
                    seed=seed,
                    prefill=prefill,
                    warnings=warnings,
                    adapter=prepared.adapter,
                    fingerprint=self.loaded.fingerprints[prepared.adapter],
                )
            )
            with learning as learned:
                yield from decode(task, learned, emit)

        return Job(
            decoder(), prepared.prompt, prepared.adapter, task.deadline, lambda e: emit(Failed(error=e))
        )
