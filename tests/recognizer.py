"""An Earley recognizer over characters that shares no code with the product.

A grammar maps each name to its alternatives. A symbol is a name, or a frozenset of characters.
"""


class Recognizer:
    def __init__(self, grammar, start="root"):
        finishing = set()
        for _ in grammar:
            finishing |= {name for name in grammar if any(_usable(body, finishing) for body in grammar[name])}
        self.is_empty = start not in finishing
        self._bodies = {
            name: [tuple(b) for b in grammar[name] if _usable(b, finishing)] for name in finishing
        }
        self._goal = (None, (start,), 1, 0)
        self._columns = {"": self._closed(set() if self.is_empty else {(None, (start,), 0, 0)}, "")}

    def accepts(self, text):
        return self._goal in self._column(text)

    def is_prefix(self, text):
        return bool(self._column(text))

    def _column(self, text):
        if text not in self._columns:
            scanned = {
                (name, body, dot + 1, origin)
                for name, body, dot, origin in self._column(text[:-1])
                if dot < len(body) and isinstance(body[dot], frozenset) and text[-1] in body[dot]
            }
            self._columns[text] = self._closed(scanned, text)
        return self._columns[text]

    def _closed(self, column, text):
        size = None
        while size != len(column):
            size = len(column)
            for name, body, dot, origin in list(column):
                if dot == len(body):
                    parents = column if origin == len(text) else self._columns[text[:origin]]
                    column |= {(n, b, d + 1, o) for n, b, d, o in parents if b[d : d + 1] == (name,)}
                elif isinstance(body[dot], str):
                    column |= {(body[dot], option, 0, len(text)) for option in self._bodies[body[dot]]}
        return column


def _usable(body, finishing):
    return all(symbol in finishing if isinstance(symbol, str) else symbol for symbol in body)
