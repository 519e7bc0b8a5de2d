"""The one way in: check a request, give it to the engine, and pass its events on."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import endpoint
from endpoint.answer import answer, check_probabilities, scores_choices
from endpoint.calibration import Asking, read_calibration
from endpoint.decisions.decision import Decision
from endpoint.decisions.jobs import DecisionJobs
from endpoint.decisions.plan import Decider
from endpoint.decoding.aligned.store import Setup, TrieStore, describe_setup
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.protocol import Decoder, TimeUp, ask
from endpoint.decoding.questions import ScorePrompt
from endpoint.decoding.sample import scored
from endpoint.decoding.task import Task
from endpoint.engine.build import build_backend
from endpoint.engine.job import Job
from endpoint.engine.loop import Engine
from endpoint.errors import RequestError
from endpoint.events import Ended, Event, Failed, Reply, Scored, Started, collect
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.model.adapters.registry import Lease
from endpoint.model.loaded import LoadedModel
from endpoint.model.weights import load_model
from endpoint.prepare import Capacity, Prepared, Preparer, check_totals
from endpoint.probabilities.asking import asking_of
from endpoint.probabilities.words import WordBreaks
from endpoint.prompt.prompt import Prompter
from endpoint.request import Request
from endpoint.settings import VALIDATION_WORKERS, Settings

log = logging.getLogger(__name__)
Result = TypeVar("Result")
Emit = Callable[[Event], None]


def _load(path: str, settings: Settings) -> LoadedModel:
    """Loads on a thread that then ends.

    OpenMP keeps workers for each thread that has used it, and idle ones
    beyond the number of cores slow every step of the model thread.
    """
    result: Future[LoadedModel] = Future()

    def load() -> None:
        try:
            result.set_result(load_model(path, settings))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=load, name="load", daemon=True).start()
    return result.result()


class Service:
    def __init__(self, path: str, settings: Settings) -> None:
        self.settings = settings
        self.calibration = read_calibration(settings.calibration) if settings.calibration else None
        self.loaded = _load(path, settings)
        loaded = self.loaded
        if self.calibration:
            self.calibration.check(loaded.fingerprints.values(), loaded.facts)
        self.prompter = Prompter(
            loaded.tokenizer, loaded.processor, loaded.model.config, settings, loaded.facts.get("images_need")
        )
        self.vocabulary = Vocabulary(loaded.tokenizer, loaded.vocab_size, loaded.end_tokens)
        self.grammars = GrammarCache(self.vocabulary, settings)
        # These indexes are built now, or the first request to need one would stall all the others.
        _ = self.vocabulary.ids_by_piece, self.vocabulary.index
        WordBreaks.of(self.vocabulary)
        self.tries = TrieStore(int(settings.trie_cache_mb * 2**20))
        image_prompt = self.prompter.probe()
        self._engine = Engine(
            lambda: build_backend(loaded, settings, image_prompt), loaded.device, settings.max_queue
        )
        backend = self._engine.backend
        loaded.adapters.connect(self._engine.call, backend.adapters_changed, backend.drop_prefixes)
        longest = backend.context_length
        self.context_length = min(longest, settings.max_total_tokens or longest)
        # How many requests run at once.
        self.width = backend.width
        capacity = Capacity(
            context_length=self.context_length,
            width=self.width,
            slots=backend.stats()["slots_total"],
            overlaps=backend.overlaps,
        )
        self.preparer = Preparer(loaded, settings, self.vocabulary, self.grammars, self.prompter, capacity)
        self._decider = Decider(loaded, settings, self.vocabulary, self.prompter, self.context_length)

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    def start(
        self,
        requests: Sequence[Request],
        deliver: Callable[[Event], None],
        trie: Trie | None = None,
        is_paused: Callable[[], bool] | None = None,
    ) -> Callable[[], None]:
        """Checks every request, starts them all, and returns a function that cancels them.

        `deliver` runs on the model thread and must not block: a caller that falls behind says so through
        `is_paused`. `trie` replaces the kept or fresh one.
        """
        check_totals(requests, self.settings)
        with ExitStack() as unless_accepted:
            leases = self.loaded.adapters.lease_all([request.adapter for request in requests])
            for lease in leases:
                unless_accepted.enter_context(lease)
            batch = [
                self._decider.plan(request, lease)
                if request.questions
                else self._prepare(_for_adapter(request, lease))
                for request, lease in zip(requests, leases, strict=True)
            ]
            # One clock serves the batch, so that no input spends its time on the preparation of the others.
            ready_at = time.monotonic()
            jobs = []
            for item, (request, planned, lease) in enumerate(zip(requests, batch, leases, strict=True)):
                emit = _emitter(item, deliver)
                seconds = request.max_time or min(self.settings.max_time, self.settings.max_time_limit)
                if isinstance(planned, Decision):
                    if self.calibration:
                        planned.calibrate(self.calibration, lease.fingerprint)
                    jobs += DecisionJobs(planned, lease, request.cache_salt, ready_at + seconds, emit).jobs
                else:
                    jobs.append(self._job(planned, lease, emit, trie, ready_at + seconds))
            for job in jobs:
                job.is_paused = is_paused
            self._engine.submit(jobs)
            # From here on, the engine releases each lease with its job.
            unless_accepted.pop_all()

        def cancel() -> None:
            for job in jobs:
                job.cancelled = True

        return cancel

    def run(self, requests: Sequence[Request]) -> list[Reply]:
        """Waits for every reply. The first failure is raised, and cancels the other requests."""
        events: list[Event] = []
        endings: queue.SimpleQueue[Ended | Failed] = queue.SimpleQueue()

        def deliver(event: Event) -> None:
            events.append(event)
            # Waking this thread for each token would take the interpreter from the model thread.
            if isinstance(event, Ended | Failed):
                endings.put(event)

        cancel = self.start(requests, deliver)
        try:
            for _ in requests:
                if isinstance(ending := endings.get(), Failed):
                    raise ending.error
        finally:
            cancel()
        return collect(events)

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
        prepared = self._prepare(request).for_saved_trie()
        if prepared.task.alignment == "mask":
            raise RequestError("alignment", "mask learns nothing that could be kept; use asap, exact or smc")
        with self.loaded.adapters.lease(request.adapter) as lease:
            return self._setup(prepared, prepared.task, lease)

    def askings(self, request: Request) -> list[Asking]:
        """What a calibration knows each of a request's questions by, or its choices."""
        if not request.questions:
            return [self._asking(self._prepare(request))]
        with self.loaded.adapters.lease(request.adapter) as lease:
            return self._decider.plan(request, lease).askings()

    def call(self, function: Callable[[], Result]) -> Result:
        """Runs `function` on the model thread, between two steps, and waits for its result."""
        return self._engine.call(function).result()

    def load_adapter(self, name: str, path: str) -> str:
        """Adds or replaces an adapter, and returns the digest of its weights."""
        return self.loaded.adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        self.loaded.adapters.unload(name)

    def info(self) -> dict[str, Any]:
        return {
            "model_id": self.settings.served_name or self.loaded.name,
            "version": endpoint.__version__,
            **self.loaded.facts,
            **self.loaded.adapters.info(),
            "takes_images": self.loaded.processor is not None,
            "calibration": str(self.calibration) if self.calibration else None,
            **self.preparer.info(),
            **self._engine.backend.info(),
            "max_input_tokens": self.context_length - 1,
            "max_total_tokens": self.context_length,
            # The rest of TGI's /info, which its clients read.
            "model_pipeline_tag": "image-text-to-text" if self.loaded.processor else "text-generation",
            "max_concurrent_requests": self.width + self.settings.max_queue,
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
        self.loaded.adapters.disconnect()

    def _prepare(self, request: Request) -> Prepared:
        check_probabilities(request)
        return self.preparer.prepare(request)

    def _asking(self, prepared: Prepared) -> Asking:
        thought, thinking = prepared.thought, None
        if thought and thought.budget != 0:
            thinking = (
                thought.budget,
                {name: part for name, part in vars(prepared.task.sampling).items() if part},
            )
        return asking_of(prepared.request, self.prompter, thinking)

    def _job(self, prepared: Prepared, lease: Lease, emit: Emit, trie: Trie | None, deadline: float) -> Job:
        if trie is not None:
            prepared = prepared.for_saved_trie()
        task = replace(prepared.task, deadline=deadline)
        calibrated = None
        if self.calibration and scores_choices(prepared.request):
            calibrated = self.calibration.find(lease.fingerprint, self._asking(prepared))

        def answer_with_trie(task: Task, emit: Emit) -> Decoder[None]:
            with self._trie_for(prepared, task, lease, trie) as learned:
                yield from answer(prepared.request, task, learned, emit, calibrated)

        def emit_counted(event: Event) -> None:
            emit(replace(event, cached_tokens=job.cached_tokens or 0) if isinstance(event, Ended) else event)

        def decoder() -> Decoder[None]:
            emit((yield from _started(prepared, task, lease)))
            yield from prepared.decode(task, answer_with_trie, emit_counted)

        def fail(error: Exception) -> None:
            try:
                emit(Failed(error=error))
            except Exception:
                log.exception("a failure could not be delivered")

        salt = prepared.request.cache_salt
        job = Job(
            decoder(), prepared.prompt, lease.key, task.deadline, fail, lease.release, salt, task.grammar
        )
        return job

    def _trie_for(
        self, prepared: Prepared, task: Task, lease: Lease, given: Trie | None
    ) -> AbstractContextManager[Trie | None]:
        if task.alignment == "mask" or scores_choices(prepared.request):
            return nullcontext()
        if given is not None:
            return nullcontext(given)
        # A seeded request must not depend on earlier ones, and `distinct` prunes the trie that it uses.
        if prepared.request.seed is not None or task.distinct:
            return self.tries.use(None)
        # A reply's `alignment` shows whether its prompt has been asked before, so callers are kept apart.
        return self.tries.use({**self._setup(prepared, task, lease), "salt": prepared.request.cache_salt})

    def _setup(self, prepared: Prepared, task: Task, lease: Lease) -> Setup:
        constraint = prepared.request.constraint
        assert constraint is not None
        return describe_setup(
            task,
            model=lease.fingerprint,
            adapter=lease.name,
            images=prepared.prompt.media_digest,
            grammar=(constraint.kind, constraint.source, self.settings.json_whitespace),
        )


def _for_adapter(request: Request, lease: Lease) -> Request:
    """A grammar decides for itself where the text ends. Free text would run on past the adapter's own end."""
    if request.constraint is not None or not lease.stop_tokens:
        return request
    return replace(request, stop_token_ids=(*request.stop_token_ids, *lease.stop_tokens))


def _emitter(item: int, deliver: Emit) -> Emit:
    """Marks each event with its request's place in the batch."""
    if not item:
        return deliver
    return lambda event: deliver(replace(event, item=item))


def _started(prepared: Prepared, task: Task, lease: Lease) -> Decoder[Started]:
    admitted_at = time.perf_counter()
    prefill: tuple[Scored, ...] = ()
    if prepared.request.prompt_logprobs and time.monotonic() < task.deadline:
        # If time runs out here, the engine raises TimeUp again at its next step, which ends the samples.
        with suppress(TimeUp):
            logprobs = yield from ask(ScorePrompt())
            prefill = tuple(scored(task, *pair) for pair in zip(task.prompt, logprobs, strict=True))
    return Started(
        prompt_tokens=len(task.prompt),
        seed=task.seed if task.sampling.do_sample else None,
        prefill=prefill,
        warnings=prepared.warnings,
        adapter=lease.name,
        fingerprint=lease.fingerprint,
        admitted_at=admitted_at,
    )
