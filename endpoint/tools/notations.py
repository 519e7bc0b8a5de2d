"""The ways, other than JSON, in which models write the arguments of a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags. A string is written as it is, and any other value as JSON."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    # Written on each side of a value, and not part of it.
    padding: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.key_open, self.key_close, self.value_open, self.value_close)))

    @property
    def key_form(self) -> tuple[str, str]:
        return self.key_open, self.key_close

    @property
    def string_ends(self) -> tuple[str, ...]:
        return self.padding + self.value_close, self.value_close


@dataclass(frozen=True)
class Bracketed:
    """Like JSON, but the names of the arguments have no quotes."""

    brackets: str
    assign: str
    # Stands on each side of a string, which has no escapes, at any depth. Inner keys are then bare as well.
    # Without one, values are Python literals.
    quote: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,) if self.quote else ()

    @property
    def key_form(self) -> tuple[str, str]:
        return "", self.assign

    @property
    def string_ends(self) -> tuple[str, ...]:
        return (self.quote or "'",)


Notation = Tagged | Bracketed
