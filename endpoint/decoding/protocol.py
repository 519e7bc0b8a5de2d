"""How decoders ask for logits.

A decoder is a generator. It yields the paths, each a tuple of tokens after the prompt, whose next logits
it needs, and is sent those logits. It knows nothing of batches or caches: to append, fork or go back is
just to yield another path. To yield the same one again costs nothing and lets other requests run.
When its time is up, `TimeUp` is thrown into it.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import suppress

from endpoint.decoding.logits import Floats

Path = tuple[int, ...]
Steps = Generator[Collection[Path], Mapping[Path, Floats], None]
# The same for a single path at a time.
Walk = Generator[Path, Floats, None]


class Guessable(Path):
    """A path whose decoder offers work that an engine may take up or ignore."""

    def guess(self, limit: int) -> Path:
        """Up to `limit` tokens that may follow, for a pass with room to score them."""
        raise NotImplementedError

    def meanwhile(self) -> None:
        """Does what needs no logits, while a device computes them."""
        raise NotImplementedError


class TimeUp(Exception):
    """The request's `max_time` has passed."""


def together(launch: Callable[[Collection[Path]], Walk | None], width: int, launches_per_step: int) -> Steps:
    """Runs up to `width` walks in step. `launch` sees where the running ones wait, and may decline."""
    waiting: dict[Walk, Path] = {}

    def resume(walk: Walk, logits: Floats | None) -> None:
        try:
            waiting[walk] = next(walk) if logits is None else walk.send(logits)
        except StopIteration:
            waiting.pop(walk, None)

    try:
        while True:
            for _ in range(launches_per_step):
                if len(waiting) >= width:
                    break
                if (walk := launch(waiting.values())) is None:
                    if not waiting:
                        return
                    break
                resume(walk, None)
            logits = yield list(dict.fromkeys(waiting.values()))
            for walk, path in list(waiting.items()):
                resume(walk, logits[path])
    except TimeUp:
        for walk in waiting:
            with suppress(TimeUp, StopIteration):
                walk.throw(TimeUp())
        raise
    finally:
        for walk in waiting:
            walk.close()
