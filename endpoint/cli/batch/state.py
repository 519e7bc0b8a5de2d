"""`--state`: what aligned sampling learns, kept in a file between runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from endpoint.cli.batch.notes import say
from endpoint.decoding.aligned.file import encode_trie, load_trie, save_trie, was_learned_under, write_state
from endpoint.decoding.aligned.trie import Trie
from endpoint.errors import GenerationError, RequestError
from endpoint.request import Request
from endpoint.service import Service

# Most is learned at the start, so the first saves come quickly and the pause then doubles.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 60.0


def as_learned(service: Service, request: Request, file: Path) -> Request:
    """The first release knew nothing of thoughts, and a file of its goes on under the prompt that it had."""
    if not file.exists() or was_learned_under(file, service.setup_of(request)):
        return request
    earlier = replace(request, ignores_thought=True)
    if not was_learned_under(file, service.setup_of(earlier)):
        return request
    say(
        f"warning: {file} was learned without closing the model's thought, and goes on in that way; "
        "name a new file for answers that follow a closed thought"
    )
    return earlier


@contextmanager
def kept_trie(service: Service, request: Request, file: Path) -> Iterator[Trie]:
    """Closes the service when it ends."""
    if request.distinct:
        raise RequestError("--state", "cannot be combined with --distinct, which prunes what it learns")
    setup = service.setup_of(request)
    with service.tries.use(None) as trie:
        if file.exists():
            load_trie(file, trie, setup)
        # This run is counted from the start, so that after a crash the same seed draws new samples.
        runs = trie.runs + 1
        save_trie(file, trie, setup, runs)

        def save() -> None:
            write_state(file, service.call(lambda: encode_trie(trie, setup, runs)))

        ended = threading.Event()
        saver = threading.Thread(target=_repeat, args=(save, ended), daemon=True)
        saver.start()
        try:
            yield trie
        finally:
            ended.set()
            saver.join()
            service.close()  # The trie is the model thread's until that ends.
            save_trie(file, trie, setup, trie.runs)


def _repeat(save: Callable[[], None], ended: threading.Event) -> None:
    pause = _FIRST_PAUSE
    warned = False
    while not ended.wait(pause):
        began = time.monotonic()
        try:
            # If the engine has stopped, the job itself reports that.
            with suppress(GenerationError):
                save()
        except RequestError as error:
            if not warned:
                say(f"warning: {error}")
            warned = True
        # Saving a large trie holds up the model, and gets a small share of the time at most.
        cost = time.monotonic() - began
        pause = min(2 * pause, max(_LONGEST_PAUSE, 20 * cost))
