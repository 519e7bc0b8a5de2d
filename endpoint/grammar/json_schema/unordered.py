"""Lists whose elements come in any order, each at most once.

These are llguidance's parametric rules. The parameter has a bit for each element that has been written, the
required ones lowest, and above those a count of the others if a size limit needs it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from endpoint.grammar.json_schema.shapes import Size
from endpoint.grammar.rules import Item

PARAMETER_BITS = 64


def _all_set(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else "true"


@dataclass(frozen=True)
class Unordered:
    """A list that is not empty. Every element is a rule."""

    comma: Item
    required: list[Item]
    optional: list[Item]
    size: Size = field(default_factory=Size)
    # An element that may come any number of times.
    extra: Item | None = None
    needs_extra: bool = False
    # Whether the extra elements wait until all the required ones are written.
    extra_waits: bool = False

    @property
    def fits(self) -> bool:
        return self._element_bits + self._count_bits <= PARAMETER_BITS

    def parts(self) -> list[Item]:
        return [self.comma, *self.required, *self.optional, *filter(None, [self.extra])]

    def keeping(self, is_possible: Callable[[Item], bool]) -> "Unordered":
        extra = self.extra if self.extra and is_possible(self.extra) else None
        return replace(self, optional=list(filter(is_possible, self.optional)), extra=extra)

    def lark(self, name: str, atom: Callable[[Item], str]) -> list[str]:
        """The definition of the rule `name`, and of its helpers."""
        comma = atom(self.comma)
        extra = atom(self.extra) if self.extra else None
        if not self._element_bits and not self._count_bits:
            return [f"{name}: {extra} ({comma} {extra})*"]
        elements = [*self.required, *[self.extra] * self.needs_extra, *self.optional]
        once = [
            f"{atom(element)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, element in enumerate(filter(None, elements))
        ]
        write = self._counted if self._count_bits or self.needs_extra else self._uncounted
        rules = write(name, once, comma, extra)
        return [f"{head}: {' | '.join(options)}" for head, options in rules.items() if options]

    def _uncounted(self, name: str, once: list[str], comma: str, extra: str | None) -> dict[str, list[str]]:
        has_required = _all_set(self._required_bits)
        has_more = f"not({_all_set(self._element_bits)})"
        first = [f"{name}_next::0x0"]
        rest = [f'"" %if {has_required}', f"{comma} {name}_next::_ %if {has_more}"]
        rules = {name: first, f"{name}_next::_": once, f"{name}_rest::_": rest}
        if extra:
            # A run of extra elements is a loop, since recursion would make each one slower than the last.
            rules[f"{name}_run"] = [f"({comma} {extra})+"]
            rest.append(f"{name}_run %if {has_required}")
            rest.append(f"{name}_run {comma} {name}_next::_ %if and({self._may_be_extra}, {has_more})")
            if self._may_be_extra == "true":
                first.append(f"{extra} {name}_rest::0x0")
        return rules

    def _counted(self, name: str, once: list[str], comma: str, extra: str | None) -> dict[str, list[str]]:
        required = once[: self._required_bits]
        optional = once[self._required_bits :] if self._most != 0 else []
        count = f"[{self._element_bits}:{self._element_bits + self._count_bits}]"
        if extra and self._most != 0:
            # llguidance inlines a rule whose only condition is `true`, and then forgets to count.
            optional.append(f"{extra} {name}_rest::_ %if and({self._may_be_extra}, ge(_, 1))")
        has_required = _all_set(self._required_bits)
        has_enough = f"ge({count}, {self._least})" if self._least else "true"
        first = []
        rest = [f'"" %if and({has_required}, {has_enough})']
        if required:
            first.append(f"{name}_required::0x0")
            rest.append(f"{comma} {name}_required::_ %if not({has_required})")
        if optional:
            has_room = "true" if self._most is None else f"lt({count}, {self._most})"
            has_more = "true" if extra else f"not({_all_set(self._element_bits)})"
            counted = f"incr({count})" if self._count_bits else "_"
            first.append(f"{name}_optional::{bool(self._count_bits) << self._element_bits:#x}")
            rest.append(f"{comma} {name}_optional::{counted} %if and({has_room}, {has_more})")
        return {
            name: first,
            f"{name}_required::_": required,
            f"{name}_optional::_": optional,
            f"{name}_rest::_": rest,
        }

    @property
    def _may_be_extra(self) -> str:
        if self.needs_extra:
            return f"bit_set({len(self.required)})"
        return _all_set(self._required_bits) if self.extra_waits else "true"

    @property
    def _required_bits(self) -> int:
        return len(self.required) + self.needs_extra

    @property
    def _element_bits(self) -> int:
        return self._required_bits + len(self.optional)

    @property
    def _least(self) -> int:
        """How many elements that are not required there must be. Any list has one element."""
        return max(0, self.size.least - self._required_bits) if self.size.least > 1 else 0

    @property
    def _most(self) -> int | None:
        """How many there may be, or None if that rules nothing out."""
        if self.size.most is None or (self.extra is None and self.size.most >= self._element_bits):
            return None
        return self.size.most - self._required_bits

    @property
    def _count_bits(self) -> int:
        return self._least.bit_length() if self._most is None else max(1, self._most.bit_length())
