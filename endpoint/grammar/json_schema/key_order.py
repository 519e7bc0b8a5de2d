"""The order of a schema's keys, which a model is not held to but usually follows."""

import json
import re
from collections.abc import Callable, Iterable, Sequence

from endpoint.grammar.token_table import Mark

_KEY_SO_FAR = re.compile(rb'[{,]\s*"((?:[^"\\]|\\.)*+)\Z')


class KeyOrders:
    def __init__(self, orders: Iterable[Sequence[str]]) -> None:
        self._orders = [[_spelled(name) for name in names] for names in dict.fromkeys(orders)]
        self._keys = {key for order in self._orders for key in order}

    def __bool__(self) -> bool:
        return bool(self._keys)

    def next_key(self, text: bytes, marks: Sequence[Mark], allows: Callable[[bytes, Mark], bool]) -> bytes:
        """The rest of the first key that may stand at the end of `text` and has one of the marks."""
        begun = _KEY_SO_FAR.search(text)
        if begun is None:
            return b""
        rests = {key: key[len(begun[1]) :] for key in self._keys if key.startswith(begun[1])}
        unwritten = {key for key, rest in rests.items() if any(allows(rest, mark) for mark in marks)}
        if not unwritten:
            return b""
        # Several objects may share a key. The one being written has the most of those that may come.
        order = max(self._orders, key=lambda order: len(unwritten.intersection(order)))
        return next(rests[key] for key in order if key in unwritten)


def _spelled(name: str) -> bytes:
    """Without the opening quote, and with the closing one."""
    return json.dumps(name, ensure_ascii=False)[1:].encode(errors="surrogatepass")
