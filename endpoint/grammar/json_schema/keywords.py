"""What it takes to meet, or to fail, each keyword that speaks of one JSON type."""

from decimal import Decimal

from endpoint.grammar.json_schema.nodes import Node, exact
from endpoint.grammar.json_schema.shapes import (
    NEVER,
    Bound,
    Condition,
    Contains,
    Items,
    Member,
    Multiple,
    Names,
    Others,
    Pattern,
    Properties,
    Quote,
    Required,
    Size,
    Stray,
    Unenforceable,
    Unique,
)
from endpoint.values import shown

NEGATED = "cannot be enforced under not, if or overlapping oneOf branches; rewrite the schema without that"

_KEYWORDS = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format quote",
    "array": "minItems maxItems items prefixItems contains uniqueItems",
    "object": "minProperties maxProperties required properties patternProperties additionalProperties "
    "propertyNames",
}
KIND_OF_KEYWORD = {keyword: kind for kind, keywords in _KEYWORDS.items() for keyword in keywords.split()}

# A list of alternatives, each a list of facts that all hold.
Ways = list[list[object]]


def whole_number(node: Node, wanted: bool) -> Multiple:
    return Multiple(Decimal(1), wanted, node)


def ways(node: Node, keyword: str, wanted: bool) -> Ways:
    """The ways for a value of the keyword's type to meet it, or to fail it if not `wanted`."""
    value = node[keyword]

    def every(cases: Ways) -> Ways:
        """Meeting the keyword takes all of the cases, and failing it any one."""
        return [[fact for case in cases for fact in case]] if wanted else cases

    def members(pattern: str | None, child: Node) -> list[object]:
        group = Others(node, pattern, Condition(child, wanted))
        return [group if wanted else Stray(group)]

    match keyword:
        case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
            upper, exclusive = keyword.endswith("aximum"), keyword.startswith("exclusive")
            return [[Bound(exact(value), upper == wanted, exclusive == wanted)]]
        case "multipleOf":
            return [[Multiple(exact(value), wanted, node)]]
        case "minLength" | "minItems" | "minProperties":
            return [[Size(least=value) if wanted else Size(most=value - 1)]]
        case "maxLength" | "maxItems" | "maxProperties":
            return [[Size(most=value) if wanted else Size(least=value + 1)]]
        case "pattern":
            return every([[Pattern(source, wanted)] for source in value])
        case "quote":
            return [[Quote() if wanted else Unenforceable(node, "format", NEGATED)]]
        case "format":
            reason = (
                f"names {shown(value)}, which is not a known format; remove it, or define it with a pattern"
            )
            return [[Unenforceable(node, keyword, reason)]]
        case "prefixItems":
            placed = [Items(index, index + 1, Condition(child, wanted)) for index, child in enumerate(value)]
            return every([[one] if wanted else [one, Size(least=one.start + 1)] for one in placed])
        case "items":
            start, condition = len(node.get("prefixItems", ())), Condition(value, wanted)
            return [[Items(start, None, condition) if wanted else Contains(start, condition, 1, None)]]
        case "contains":
            least, most, condition = node.get("minContains", 1), node.get("maxContains"), Condition(value)
            if wanted:
                return [[Contains(0, condition, least, most)]]
            too_few: Ways = [[Contains(0, condition, 0, least - 1)]] if least else []
            return too_few if most is None else [*too_few, [Contains(0, condition, most + 1, None)]]
        case "uniqueItems" if wanted:
            return [[Unique(node)] if value else []]
        case "uniqueItems":
            return [[Size(least=2), Unenforceable(node, keyword, NEGATED)]] if value else []
        case "required":
            return [[Required(tuple(value))]] if wanted else [[Member(name, NEVER)] for name in value]
        case "properties" if wanted:
            return [[Properties(node)]]
        case "properties":
            return [
                [Required((name,)), Member(name, Condition(child, False))] for name, child in value.items()
            ]
        case "patternProperties":
            return every([members(pattern, child) for pattern, child in value.items()])
        case "additionalProperties":
            return [members(None, value)] if wanted or value else []
        case "propertyNames":
            return [[Names(value)] if wanted else [Size(least=1), Unenforceable(node, keyword, NEGATED)]]
    raise AssertionError(keyword)
