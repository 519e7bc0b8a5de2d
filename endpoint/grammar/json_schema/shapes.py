"""A shape: the values of one JSON type that meet a list of plain facts. A schema is a union of shapes."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from endpoint.grammar.json_schema.nodes import Node


class Condition(NamedTuple):
    """A value must meet `node`, or fail it if not `wanted`."""

    node: Node
    wanted: bool = True


# Conditions that all hold. Members and items stay in this form, which lets a schema be recursive.
Term = tuple[Condition, ...]
NEVER = Condition(Node("#"), wanted=False)


def is_never(condition: Condition) -> bool:
    return condition.node.get("enum") == {} if condition.wanted else not condition.node


def term_of(conditions: list[Condition]) -> Term:
    """Equal conditions give equal terms, however they were referred to."""
    direct = []
    for node, wanted in conditions:
        while len(node) == 1 and "$ref" in node:
            node = node["$ref"]
        if is_never(Condition(node, wanted)):
            return (NEVER,)
        if not is_never(Condition(node, not wanted)):
            direct.append(Condition(node, wanted))
    return tuple(dict.fromkeys(direct))


@dataclass(frozen=True)
class Size:
    """Of a string, an array or an object."""

    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Bound:
    value: Decimal
    upper: bool
    exclusive: bool


@dataclass(frozen=True)
class Multiple:
    step: Decimal
    wanted: bool
    origin: Node


@dataclass(frozen=True)
class Pattern:
    source: str
    wanted: bool


@dataclass(frozen=True)
class Quote:
    """The string is a stretch of the source."""


@dataclass(frozen=True)
class Except:
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Items:
    start: int
    stop: int | None
    condition: Condition


@dataclass(frozen=True)
class Contains:
    """From index `start` on, between `least` and `most` items meet the condition."""

    start: int
    condition: Condition
    least: int
    most: int | None


@dataclass(frozen=True)
class Unique:
    origin: Node


@dataclass(frozen=True)
class Properties:
    """The `properties` of `node`."""

    node: Node


@dataclass(frozen=True)
class Member:
    name: str
    condition: Condition


@dataclass(frozen=True)
class Required:
    names: tuple[str, ...]


@dataclass(frozen=True)
class Others:
    """The members that match `pattern` or, without one, that `node` neither names nor matches."""

    node: Node
    pattern: str | None
    condition: Condition


@dataclass(frozen=True)
class Stray:
    """At least one of these members exists and meets their condition."""

    members: Others


@dataclass(frozen=True)
class Names:
    node: Node


@dataclass(frozen=True)
class Unenforceable:
    """Refused only if a shape that has it is needed in the end."""

    origin: Node
    keyword: str
    reason: str


Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Shape:
    """With `values`, the shape is that finite set, given by `identity`, and has no facts."""

    kind: str
    facts: tuple[object, ...] = ()
    values: tuple[Hashable, ...] | None = None

    def having(self, *facts: object) -> "Shape":
        return Shape(self.kind, tuple(dict.fromkeys((*self.facts, *facts))))

    def all(self, kind: type[Fact]) -> Iterator[Fact]:
        return (fact for fact in self.facts if isinstance(fact, kind))

    def size(self) -> Size:
        sizes = list(self.all(Size))
        most = min((size.most for size in sizes if size.most is not None), default=None)
        return Size(max((size.least for size in sizes), default=0), most)

    def item(self, index: int) -> Term:
        reaching = (fact for fact in self.all(Items) if fact.stop is None or index < fact.stop)
        return term_of([fact.condition for fact in reaching if fact.start <= index])

    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for fact in self.all(Required) for name in fact.names)

    def names(self) -> list[str]:
        """The members that have a place of their own, in the order in which they are written."""
        listed = [name for fact in self.all(Properties) for name in fact.node["properties"]]
        listed += [*self.required(), *(fact.name for fact in self.all(Member))]
        listed += [name for fact in self.all(Stray) for name in fact.members.node.get("properties", ())]
        return list(dict.fromkeys(listed))

    def patterns(self) -> list[str]:
        """The patterns that members are told apart by."""
        groups = [*self.all(Others), *(fact.members for fact in self.all(Stray))]
        return list(dict.fromkeys(p for group in groups for p in group.node.get("patternProperties", ())))

    def member(self, name: str | None, matched: set[str]) -> Term:
        """For the member `name`, or any that has no place of its own, that matches just these patterns."""
        listings = (fact.node["properties"] for fact in self.all(Properties))
        conditions = [Condition(listing[name]) for listing in listings if name in listing]
        conditions += [fact.condition for fact in self.all(Member) if fact.name == name]
        conditions += [fact.condition for fact in self.all(Others) if covers(fact, name, matched)]
        return term_of(conditions)


def covers(group: Others, name: str | None, matched: set[str]) -> bool:
    if group.pattern is not None:
        return group.pattern in matched
    return name not in group.node.get("properties", ()) and matched.isdisjoint(
        group.node.get("patternProperties", ())
    )
