"""The decoder of a whole request."""

from collections.abc import Callable

from endpoint.decoding.aligned.asap import sample_asap
from endpoint.decoding.aligned.exact import ExactSampler
from endpoint.decoding.aligned.smc import sample_smc
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.mask import sample_masked
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Steps, TimeUp
from endpoint.decoding.sample import Draft
from endpoint.decoding.task import Task
from endpoint.events import Ended, Event

_FALLBACK_PARTICLES = 32


def decode(task: Task, trie: Trie | None, emit: Callable[[Event], None]) -> Steps:
    """Emits the samples and then `Ended`. Every alignment but `mask` needs a trie."""
    outbox = Outbox(task, emit, trie)
    try:
        if trie is not None:
            trie.runs += 1
            yield from _aligned(task, outbox, trie)
        yield from sample_masked(task, outbox)
        if outbox.missing:
            outbox.warnings.append(f"distinct: {outbox.missing} samples are missing; raise max_attempts")
    except TimeUp:
        unstarted = Draft(task)
        unstarted.close("time")
        while outbox.finish(unstarted, task.alignment):
            pass
        if trie is not None or outbox.missing:
            outbox.warnings.append("max_time: the deadline cut this request short, which favours short texts")
    emit(Ended(exhausted=outbox.exhausted, warnings=tuple(outbox.warnings)))


def _aligned(task: Task, outbox: Outbox, trie: Trie) -> Steps:
    if task.alignment == "asap":
        yield from sample_asap(task, outbox, trie)
    elif task.alignment == "smc":
        yield from sample_smc(task, outbox, trie, task.particles)
    else:
        sampler = ExactSampler(task, outbox, trie)
        yield from sampler.run()
        # Small populations, because the deadline would cut all of a running one's particles.
        yield from sample_smc(
            task, outbox, trie, min(task.particles, _FALLBACK_PARTICLES), sampler.last_launch
        )
