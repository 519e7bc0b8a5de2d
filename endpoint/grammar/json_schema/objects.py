"""Rules for objects: members in any order, or past a size in the schema's order with unnamed ones last."""

from itertools import product

from endpoint.grammar.json_schema.keywords import NEGATED
from endpoint.grammar.json_schema.shapes import (
    NEVER,
    Condition,
    Member,
    Names,
    Others,
    Properties,
    Required,
    Shape,
    Size,
    Stray,
    Unenforceable,
    covers,
    term_of,
)
from endpoint.grammar.json_schema.unordered import PARAMETER_BITS, Unordered
from endpoint.grammar.json_schema.variety import count_strings, is_endless
from endpoint.grammar.json_schema.writing import Writer
from endpoint.grammar.rules import Item, Rule
from endpoint.grammar.token_table import Mark


def object_rule(writer: Writer, shape: Shape) -> Rule:
    options = [_witnesses(writer, shape, stray) for stray in shape.all(Stray)]
    alternatives = []
    for choice in product(*options):
        facts = [fact for witness in choice if witness is not None for fact in witness]
        alternatives += _object(writer, shape.having(*facts), needs_unnamed=None in choice)
    return alternatives


def _witnesses(writer: Writer, shape: Shape, stray: Stray) -> list[list[object] | None]:
    """The facts that make each named member the stray one, and None if any unnamed member would do."""
    group = stray.members
    names = [name for name in shape.names() if covers(group, name, writer.solver.matched(shape, name))]
    found: list[list[object] | None] = [[Required((name,)), Member(name, group.condition)] for name in names]
    classes = [(covers(group, None, matched), matched) for _, matched in _key_classes(writer, shape)]
    terms = [(covered, shape.member(None, matched)) for covered, matched in classes]
    terms = [(covered, term) for covered, term in terms if writer.solver.solve(term)]
    if not any(covered and writer.solver.solve(term_of([*term, group.condition])) for covered, term in terms):
        return found
    failing = Condition(group.condition.node, not group.condition.wanted)
    if all(covered and not writer.solver.solve(term_of([*term, failing])) for covered, term in terms):
        return [*found, None]
    raise group.node.refusal(
        "additionalProperties" if group.pattern is None else "patternProperties", NEGATED
    )


def _object(writer: Writer, shape: Shape, needs_unnamed: bool) -> Rule:
    required = shape.required()
    size = shape.size()
    named = _named_members(writer, shape)
    if not required.keys() <= named.keys():
        return []
    classes = [(key, shape.member(None, matched)) for key, matched in _key_classes(writer, shape)]
    classes = [(key, term) for key, term in classes if writer.solver.solve(term)]
    if classes and (missing := size.least - len(named)) > 1:
        keys = writer.terminals.define(" | ".join(key for key, _ in classes))
        if count_strings(writer, keys, missing) < missing:
            return []
    if classes and shape.names() and not shape.patterns() and not any(shape.all(Names)):
        classes.append((_long_keys(writer, shape), classes[0][1]))
    unnamed = writer.rule([writer.marked_member(key, term, Mark.ONCE) for key, term in classes])

    members = [(member, name in required) for name, member in named.items()]
    may_be_too_few = size.least > max(1, len(required))
    may_be_too_many = size.most is not None and (bool(classes) or size.most < len(members))
    if may_be_too_few or may_be_too_many:
        contents = _counted(writer, members, unnamed, needs_unnamed, size)
    else:
        contents = _uncounted(writer, members, unnamed, needs_unnamed)
    if named:
        writer.productions.key_orders.append(list(named))
    if len(named) > 1 or (named and classes):
        elements = Unordered(
            writer.comma,
            required=[member for member, is_required in members if is_required],
            optional=[member for member, is_required in members if not is_required],
            size=size,
            extra=unnamed if classes else None,
            needs_extra=needs_unnamed,
            # A model that was not shown the schema would otherwise make up keys and never find the required
            # ones. A schema that expects other keys says so.
            extra_waits=not (needs_unnamed or any(shape.all(Others))),
        )
        if not elements.fits:
            writer.productions.warnings.append(_fixed_order_warning(shape, len(named)))
        contents = writer.any_order(elements, contents)
    may_be_empty = not (required or size.least or needs_unnamed)
    return writer.enclosed("{}", contents, may_be_empty, _variety_of_keys(writer, shape) if classes else None)


def _named_members(writer: Writer, shape: Shape) -> dict[str, Item]:
    """A rule for each named member that may be there."""
    required = shape.required()
    members = {}
    for name in shape.names():
        term = shape.member(name, writer.solver.matched(shape, name))
        if term != (NEVER,) and all(writer.validator.accepts(fact.node, name) for fact in shape.all(Names)):
            mark = Mark.REQUIRED if name in required else Mark.OPTIONAL
            members[name] = writer.rule([writer.marked_member(writer.names([name]), term, mark)])
    return members


def _long_keys(writer: Writer, shape: Shape) -> str:
    """Keys that are longer than any name. They are allowed already, but llguidance can tell at a glance that
    this terminal takes any plain text, and then need not try each token. That makes a mask ten times cheaper.
    """
    return writer.terminals.define(f"{writer.terminals.character}{{{1 + max(map(len, shape.names()))},}}")


def _variety_of_keys(writer: Writer, shape: Shape) -> Mark:
    spelling = term_of([Condition(fact.node) for fact in shape.all(Names)])
    return Mark.MANY if not shape.patterns() and is_endless(writer, spelling) else Mark.FEW


def _fixed_order_warning(shape: Shape, count: int) -> str:
    path = next((f" at {fact.node.path}" for fact in shape.all(Properties)), "")
    return (
        f"grammar: the {count} properties of the object{path} must come in the schema's order, since any "
        f"order works for at most {PARAMETER_BITS}; list them as the model writes them, or split the object"
    )


def _uncounted(writer: Writer, members: list[tuple[Item, bool]], unnamed: Item, needs_unnamed: bool) -> Rule:
    """One alternative for each member that can be the first. The last comes first: llguidance compiles
    rules by recursion, and this way each tail is known by the time a longer one needs it."""
    first_required = next((index for index, (_, required) in enumerate(members) if required), len(members))
    contents = [[unnamed, *writer.listed(unnamed, 0, None)]] if first_required == len(members) else []
    tail = writer.listed(unnamed, needs_unnamed, None)
    for index, (member, required) in reversed(list(enumerate(members))):
        writer.budget.check()
        if index <= first_required:
            tail = [writer.rule([tail])]
            contents.append([member, *tail])
        tail = [*([writer.comma, member] if required else writer.listed(member, 0, 1)), *tail]
    return contents


def _counted(
    writer: Writer, members: list[tuple[Item, bool]], unnamed: Item, needs_unnamed: bool, size: Size
) -> Rule:
    """One rule for each place and each number of members before it, as far as that number matters."""
    top = min(len(members), max(size.least, 1) if size.most is None else size.most)

    def ending(count: int) -> Rule:
        least, most = max(size.least - count, needs_unnamed), None if size.most is None else size.most - count
        if most is not None and most < max(least, count == 0):
            return []
        if count:
            return [writer.listed(unnamed, least, most)]
        return [[unnamed, *writer.listed(unnamed, least - 1, None if most is None else most - 1)]]

    rest = [writer.rule(ending(count)) for count in range(top + 1)]
    for index, (member, required) in reversed(list(enumerate(members))):
        before = []
        for count in range(min(index, top) + 1):
            options = [] if required else [[rest[count]]]
            if count != size.most:
                options.append([*[writer.comma] * (count > 0), member, rest[min(count + 1, top)]])
            before.append(writer.rule(options))
        rest = before
    return [[rest[0]]]


def _key_classes(writer: Writer, shape: Shape) -> list[tuple[str, set[str]]]:
    """The keys that have no place of their own, split by the patterns that they match."""
    terminals, patterns = writer.terminals, shape.patterns()
    if not patterns and shape.member(None, set()) == (NEVER,):
        return []
    keys = terminals.anything
    if spelling := term_of([Condition(fact.node) for fact in shape.all(Names)]):
        strings = [one for one in writer.solver.solve(spelling) if one.kind == "string"]
        for fact in (fact for one in strings for fact in one.all(Unenforceable)):
            raise fact.origin.refusal(fact.keyword, fact.reason)
        if not (contents := list(filter(None, map(writer.content, strings)))):
            return []
        keys = terminals.define(" | ".join(contents))
    if names := shape.names():
        keys = terminals.define(f"{keys} & ~{writer.texts(names)}")
    classes: list[tuple[str, set[str]]] = (
        [(keys, set())] if not spelling or terminals.is_inhabited(keys) else []
    )
    for pattern in patterns:
        if regex := terminals.regex(pattern, search=True):
            inside = [(terminals.define(f"{key} & {regex}"), matched | {pattern}) for key, matched in classes]
            outside = [(terminals.define(f"{key} & ~{regex}"), matched) for key, matched in classes]
            classes = [(key, matched) for key, matched in inside + outside if terminals.is_inhabited(key)]
    return classes
