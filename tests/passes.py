"""Watching and holding up the model's forward passes."""

import itertools
import threading
from contextlib import ExitStack, contextmanager


def on_forward(handler, hook):
    """Calls `hook(ids, logits)` at the end of each forward pass. Closing the result stops that."""
    model, hooks, ids = handler.service.loaded.model, ExitStack(), []
    first, last = model.get_input_embeddings(), model.get_output_embeddings()

    def after_the_pass(_, inputs, logits):
        # This returns nothing, because torch would put any result in the place of the logits.
        hook(ids.pop(), logits)

    hooks.enter_context(first.register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0])))
    hooks.enter_context(last.register_forward_hook(after_the_pass))
    return hooks


@contextmanager
def held_at_pass(handler, number):
    """Inside, the model waits at this forward pass, so a request cannot end before the test looks at it."""
    left, passes = threading.Event(), itertools.count(1)

    def hold(ids, logits):
        if next(passes) == number:
            left.wait(30)

    with on_forward(handler, hold):
        try:
            yield
        finally:
            left.set()
