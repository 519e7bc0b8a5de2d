"""Watching a command that runs in the test's own process."""

import json
import os
import threading
from contextlib import contextmanager


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@contextmanager
def signal_when(condition, number):
    left = threading.Event()

    def watch():
        while not left.wait(0.02):
            if condition():
                return os.kill(os.getpid(), number)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        left.set()
        watcher.join()
