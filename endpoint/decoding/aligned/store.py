"""The tries kept between requests, under one memory ceiling."""

import hashlib
import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from endpoint.decoding.aligned.trie import NODE_BYTES, Trie
from endpoint.decoding.task import Task

# What a trie was learned under: for each part of the setup, a digest.
Setup = Mapping[str, str]
# One more entry, which is no digest: the revision of the grammar's masks, if later than the first.
MASKS = "masks"


def describe_setup(task: Task, **parts: object) -> Setup:
    """State files store this, so a part's digest must never change. Options that are off are left out."""
    parts |= {name: value for name, value in asdict(task.sampling).items() if value not in (None, ())}
    parts |= {"prompt": task.prompt, "max_new_tokens": task.max_new_tokens, "stop": sorted(task.stop)}
    parts["end_tokens"] = sorted(task.vocabulary.end_tokens)
    if task.stop_token_ids:
        parts["stop_token_ids"] = sorted(task.stop_token_ids)
    if task.start:
        parts["start"] = list(task.start)
    if task.grammar and task.grammar.quoting:
        parts["quote_from"] = task.grammar.quoting.source.text
    setup = {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:32] for name, part in parts.items()}
    if task.strip_leading_space or task.token_grammar or (task.grammar and task.grammar.revision > 1):
        setup[MASKS] = "2"
    return setup


class TrieStore:
    def __init__(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._kept: OrderedDict[tuple[tuple[str, str], ...], Trie] = OrderedDict()
        self._users: Counter[Trie] = Counter()
        self._lock = threading.RLock()
        self.size = 0

    def __len__(self) -> int:
        return len(self._kept)

    @contextmanager
    def use(self, setup: Setup | None) -> Iterator[Trie]:
        """The trie of `setup`, or with None a fresh one that is dropped afterwards."""
        key = tuple(sorted((setup or {}).items()))
        with self._lock:
            trie = self._kept.get(key) or Trie(self._claim)
            # A key takes about as much room as four nodes.
            if setup is not None and (key in self._kept or trie.grow(4 * NODE_BYTES)):
                self._kept[key] = trie
                self._kept.move_to_end(key)
            self._users[trie] += 1
        try:
            yield trie
        finally:
            with self._lock:
                self._users[trie] -= 1
                if not self._users[trie]:
                    del self._users[trie]
                    if self._kept.get(key) is not trie:
                        self.size -= trie.size

    def reset(self) -> None:
        """Forgets everything. Running requests keep their tries until they end."""
        with self._lock:
            self.size -= sum(trie.size for trie in self._kept.values() if trie not in self._users)
            self._kept.clear()

    def _claim(self, size: int) -> bool:
        with self._lock:
            while self.size + size > self._ceiling:
                idle = next((key for key, trie in self._kept.items() if trie not in self._users), None)
                if idle is None:
                    return False
                self.size -= self._kept.pop(idle).size
            self.size += size
            return True
