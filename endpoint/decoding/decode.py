"""The decoder of a whole request."""

from collections.abc import Callable

from endpoint.decoding.aligned.asap import sample_asap
from endpoint.decoding.aligned.exact import ExactSampler
from endpoint.decoding.aligned.smc import sample_smc
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.mask import MaskedWalk, sample_masked
from endpoint.decoding.outbox import Outbox, Review
from endpoint.decoding.protocol import Decoder, TimeUp, together
from endpoint.decoding.quotes.walk import QuotingWalk
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.events import Ended, Event

_FALLBACK_PARTICLES = 32
_REVIEWS_PER_STEP = 1024


def decode(
    task: Task, trie: Trie | None, emit: Callable[[Event], None], review: Review | None = None
) -> Decoder[None]:
    """Emits the samples and then `Ended`. Every alignment but `mask` needs a trie."""
    outbox = Outbox(task, emit, trie, review)
    sampling = _sample(task, outbox, trie)
    try:
        yield from _beside_reviews(sampling, outbox, task.width) if review else sampling
    except TimeUp:
        unstarted = SampleState(task)
        unstarted.close("time")
        while outbox.finish(unstarted, task.alignment):
            pass
        outbox.skip_reviews()
        if trie is not None or outbox.missing:
            outbox.warnings.append("max_time: the deadline cut this request short, which favours short texts")
    emit(Ended(exhausted=outbox.exhausted, warnings=tuple(outbox.warnings)))


def _beside_reviews(sampling: Decoder[None], outbox: Outbox, width: int) -> Decoder[None]:
    first = iter([sampling])
    return together(lambda waiting: next(first, None) or outbox.next_review(), 1 + width, _REVIEWS_PER_STEP)


def _sample(task: Task, outbox: Outbox, trie: Trie | None) -> Decoder[None]:
    if trie is not None and task.max_new_tokens:
        trie.runs += 1
        yield from _aligned(task, outbox, trie)
    # `distinct` steers by the sample's own text, which a draft runs ahead of.
    drafts_quotes = task.grammar and task.grammar.quoting and not task.distinct
    yield from sample_masked(task, outbox, QuotingWalk if drafts_quotes else MaskedWalk)
    if outbox.missing:
        outbox.warnings.append(f"distinct: {outbox.missing} samples are missing; raise max_attempts")


def _aligned(task: Task, outbox: Outbox, trie: Trie) -> Decoder[None]:
    if task.alignment == "asap":
        yield from sample_asap(task, outbox, trie)
    elif task.alignment == "smc":
        yield from sample_smc(task, outbox, trie, task.particles)
    else:
        sampler = ExactSampler(task, outbox, trie)
        yield from sampler.run()
        # Small populations, because the deadline would cut all of a running one's particles.
        particles = min(task.particles, _FALLBACK_PARTICLES)
        yield from sample_smc(task, outbox, trie, particles, sampler.last_launch)
