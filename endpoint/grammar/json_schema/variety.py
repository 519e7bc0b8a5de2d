"""How many different values a schema has, which decides whether a set of them can run out."""

import math

from endpoint.grammar.json_schema.numbers import count_numbers
from endpoint.grammar.json_schema.shapes import (
    Contains,
    Except,
    Names,
    Others,
    Pattern,
    Quote,
    Shape,
    Stray,
    Term,
    Unique,
)
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.repeats.guard import LONG_STRING

_MAX_DEPTH = 4


def is_endless(writer: Writer, term: Term) -> bool:
    """Whether a new value can always be found, also after an opening quote or bracket. False if unsure."""
    shapes = [shape for shape in writer.solver.solve(term) if shape.kind in ("string", "array", "object")]
    return bool(shapes) and all(_is_free_text(shape) or _holds_free_text(writer, shape) for shape in shapes)


def _is_free_text(shape: Shape) -> bool:
    if shape.kind != "string" or shape.values is not None or any(shape.all(Pattern)) or any(shape.all(Quote)):
        return False
    most = shape.size().most
    return most is None or most >= LONG_STRING


def _holds_free_text(writer: Writer, shape: Shape) -> bool:
    if shape.kind == "string" or shape.values is not None or shape.size().most is not None:
        return False
    if any(shape.all(Names)):
        return False
    if shape.kind == "object" and not any(shape.all(Others)):
        return True
    terms = [shape.member(name, writer.solver.matched(shape, name)) for name in shape.names()]
    return not shape.facts or any(_is_free_text(one) for term in terms for one in writer.solver.solve(term))


def count_values(writer: Writer, term: Term, enough: int, depth: int = 0) -> int:
    """A lower bound. Counting may stop at `enough`."""
    # Shapes of one kind may overlap, so only the largest of each kind counts.
    largest: dict[str, int] = {}
    for shape in writer.solver.solve(term):
        count = _count_shape(writer, shape, enough, depth)
        largest[shape.kind] = max(count, largest.get(shape.kind, 0))
    return min(enough, sum(largest.values()))


def count_strings(writer: Writer, content: str, enough: int) -> int:
    """Of a terminal. Each prefix that it allows leads to a string of its own, so few are followed far."""
    prefixes = [writer.terminals.compiled(content).start()]
    whole = 0
    while prefixes:
        writer.budget.check()
        engine = prefixes.pop(0)
        whole += engine.is_accepting()
        following = [byte for byte, bias in enumerate(engine.compute_logit_bias()[:0xFF]) if bias]
        if whole + len(prefixes) + len(following) >= enough:
            return enough
        for byte in following:
            prefixes.append(engine.deep_copy())
            prefixes[-1].consume_token(byte)
    return whole


def _count_shape(writer: Writer, shape: Shape, enough: int, depth: int) -> int:
    if shape.values is not None:
        return len(shape.values)
    if shape.kind == "number":
        return count_numbers(shape, enough)
    if _is_free_text(shape) and not any(shape.all(Except)):
        return enough
    if shape.kind == "string":
        content = writer.content(shape)
        return count_strings(writer, content, enough) if content else 0
    if _holds_free_text(writer, shape):
        return enough
    if depth == _MAX_DEPTH or any(shape.all(Contains)) or any(shape.all(Stray)):
        return 1
    count = _count_arrays if shape.kind == "array" else _count_objects
    return count(writer, shape, enough, depth + 1)


def _count_arrays(writer: Writer, shape: Shape, enough: int, depth: int) -> int:
    size = shape.size()
    longest = min(size.least + enough, math.inf if size.most is None else size.most)
    total = int(size.least == 0)
    of_this_length = 1
    for index in range(int(longest)):
        writer.budget.check()
        taken = index if any(shape.all(Unique)) else 0
        of_this_length *= max(0, count_values(writer, shape.item(index), enough + taken, depth) - taken)
        if index + 1 >= size.least:
            total += of_this_length
        if total >= enough:
            break
    return total


def _count_objects(writer: Writer, shape: Shape, enough: int, depth: int) -> int:
    size = shape.size()
    required = shape.required()
    may_vary_keys = size.most is None and size.least <= len(required) and not any(shape.all(Names))
    if may_vary_keys and not shape.patterns() and writer.solver.solve(shape.member(None, set())):
        return enough
    total = 1
    for name in shape.names() if may_vary_keys else required:
        values = count_values(writer, shape.member(name, writer.solver.matched(shape, name)), enough, depth)
        total *= values if name in required else values + 1
    return total
