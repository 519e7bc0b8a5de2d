"""JSON numbers within exact decimal bounds."""

import json
import math
from decimal import Decimal
from fractions import Fraction

from endpoint.grammar.json_schema.keywords import NEGATED
from endpoint.grammar.json_schema.nodes import exact
from endpoint.grammar.json_schema.shapes import Bound, Except, Multiple, Shape
from endpoint.grammar.terminals import Terminals

# Digits are bounded, as whitespace is, or a model in a loop would write nothing else. This many may stand on
# each side of the point, besides those that the schema's own numbers need.
MAX_DIGITS = 100
_MAX_ENDINGS = 250
_EXPONENTS = range(-99, 100)
# llguidance holds bounds as doubles, and a step's digits in 32 bits that it multiplies by ten.
_LARGEST_EXACT = 10**15
_LARGEST_STEP = 10**8


def is_empty(shape: Shape) -> bool:
    """True only if it certainly is."""
    step = _step(shape)
    if step and any(not fact.wanted and step % Fraction(fact.step) == 0 for fact in shape.all(Multiple)):
        return True
    low, high = _bounds(shape)
    if low is None or high is None:
        return False
    if step:
        return _nearest_multiple(low, step) > _nearest_multiple(high, step)
    return low.value > high.value or (low.value == high.value and (low.exclusive or high.exclusive))


def whole_values(shape: Shape, limit: int) -> list[int] | None:
    """Every value, if the shape is a plain range of at most `limit` integers."""
    low, high = _bounds(shape)
    plain = all(fact.wanted for fact in shape.all(Multiple)) and not any(shape.all(Except))
    if low is None or high is None or not plain or not (step := _step(shape)) or step.denominator != 1:
        return None
    first, last = int(_nearest_multiple(low, step)), int(_nearest_multiple(high, step))
    return list(range(first, last + 1, int(step))) if (last - first) // step < limit else None


def count_numbers(shape: Shape, enough: int) -> int:
    """A lower bound. Counting may stop at `enough`."""
    low, high = _bounds(shape)
    step = _step(shape)
    if low is None or high is None:
        return enough
    if step is None:
        return enough if low.value < high.value else 1
    first = int(_nearest_multiple(low, step) / step)
    last = int(_nearest_multiple(high, step) / step)
    count = last - first + 1 - sum(len(fact.values) for fact in shape.all(Except))
    for fact in shape.all(Multiple):
        if not fact.wanted:
            period = (Fraction(fact.step) / step).numerator
            count -= last // period - (first - 1) // period
    return max(1, count)


def number_lark(shape: Shape, terminals: Terminals) -> str | None:
    """A Lark atom for the shape, or None if no number has it."""
    step, bounds = _step(shape), [bound for bound in _bounds(shape) if bound]
    unwanted = [fact for fact in shape.all(Multiple) if not fact.wanted]
    excluded = [exact(v) for fact in shape.all(Except) for v in fact.values]
    stated = [*(bound.value for bound in bounds), *(fact.step for fact in shape.all(Multiple))]
    whole, fraction = _spelling(stated)
    if not (step or bounds or unwanted or excluded):
        return terminals.define(f"/{whole}{fraction}([eE][+-]?[0-9]{{1,3}})?/")
    if step and _multiples(step) is None:
        return _by_llguidance(shape, step, bool(unwanted or excluded))

    parts = [f"/{whole}{'' if step and step.denominator == 1 else fraction}/", *map(_within, bounds)]
    if step and step != 1:
        parts.append(f"/{_multiples(step)}/")
    for fact in unwanted:
        if (multiples := _multiples(Fraction(fact.step))) is None:
            raise fact.origin.refusal("multipleOf", NEGATED)
        parts.append(f"~/{multiples}/")
    if excluded:
        signs = {-1: "-", 0: "-?", 1: ""}
        parts.append(f"~/{'|'.join(signs[(v > 0) - (v < 0)] + _equal(v) for v in excluded)}/")
    name = terminals.define(" & ".join(parts))
    if (unwanted or excluded) and not terminals.is_inhabited(name):
        return None
    scientific = [] if step or unwanted or excluded else _scientific(bounds, fraction)
    return terminals.define(" | ".join([name, *scientific])) if scientific else name


def _spelling(stated: list[Decimal]) -> tuple[str, str]:
    """Regexes for the part before the point and for the optional part from it on."""
    digits = [_digits(number) for number in stated]
    before = max([MAX_DIGITS, *(len(whole) + 1 for whole, _ in digits)])
    after = MAX_DIGITS + max((len(fraction) for _, fraction in digits), default=0)
    return f"-?(0|[1-9][0-9]{{0,{before - 1}}})", rf"(\.[0-9]{{1,{after}}})?"


def _step(shape: Shape) -> Fraction | None:
    steps = [Fraction(fact.step) for fact in shape.all(Multiple) if fact.wanted]
    if not steps:
        return None
    return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))


def _bounds(shape: Shape) -> tuple[Bound | None, Bound | None]:
    lower = [bound for bound in shape.all(Bound) if not bound.upper]
    upper = [bound for bound in shape.all(Bound) if bound.upper]
    return (
        max(lower, key=lambda bound: (bound.value, bound.exclusive), default=None),
        min(upper, key=lambda bound: (bound.value, not bound.exclusive), default=None),
    )


def _nearest_multiple(bound: Bound, step: Fraction) -> Fraction:
    """The first one on the allowed side of the bound."""
    steps = Fraction(bound.value) / step
    if bound.upper:
        return step * (math.ceil(steps) - 1 if bound.exclusive else math.floor(steps))
    return step * (math.floor(steps) + 1 if bound.exclusive else math.ceil(steps))


def _multiples(step: Fraction) -> str | None:
    """A regex for the multiples, if their last digits tell them and there are not too many endings."""
    places = len(str(step.denominator)) - 1
    if places and step == Fraction(1, 10**places):
        return rf"-?[0-9]+(\.[0-9]{{1,{places}}}0*)?"
    width = next((n for n in range(len(str(step.numerator)) + 4) if 10**n % step == 0), None)
    if width is None or 10**width / step > _MAX_ENDINGS:
        return None
    options = []
    for count in range(int(10**width / step)):
        ending = Decimal(count * step.numerator) / step.denominator
        whole = _digits(ending)[0]
        padding = f"([0-9]*{'0' * (width - len(whole))})?" if width else "[0-9]+"
        options.append(padding + _equal(ending)[0 if width else 1 :])
    return f"-?({'|'.join(options)})"


def _digits(value: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(value: Decimal) -> str:
    whole, fraction = _digits(value)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _greater(value: Decimal) -> str:
    """Unsigned numbers above the size of `value`: longer, or the same up to a digit that is higher."""
    whole, fraction = _digits(value)
    options = [f"[0-9]{{{len(whole) + 1},}}"]
    leading = whole.rstrip("0")
    for index, digit in enumerate(leading):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}")
    options = [rf"({'|'.join(options)})(\.[0-9]*)?"]
    if zeros := len(whole) - len(leading):
        options.append(rf"{leading}[0-9]{{{zeros}}}(\.[0-9]*)?/ & /{leading}0*[1-9].*")
    skipped = len(fraction) - len(fraction.lstrip("0"))
    after_point = [f"0{{0,{skipped - 1}}}[1-9]"] if skipped else []
    after_point += [
        f"{fraction[:i]}[{int(d) + 1}-9]" for i, d in enumerate(fraction) if d != "9" and i >= skipped
    ]
    options.append(rf"{whole}\.({'|'.join([*after_point, f'{fraction}0*[1-9]'])})[0-9]*")
    return " | ".join(f"/{option}/" for option in options)


def _within(bound: Bound) -> str:
    """A Lark expression that, among numbers without an exponent, holds for those within the bound."""
    if bound.value == 0 and not bound.upper and not bound.exclusive:
        return "/[0-9.]+/"  # Leaving out -0 keeps a model from starting a negative number at all.
    # Either the number lies beyond the bound as seen from zero, or it must not.
    beyond = bound.exclusive if bound.value == 0 else (bound.value < 0) == bound.upper
    sign = '"-" ' if bound.upper == beyond else ""
    equal = f" | /{_equal(bound.value)}/" if bound.exclusive != beyond else ""
    return f"{'' if beyond else '~'}({sign}({_greater(bound.value)}{equal}))"


def _scientific(bounds: list[Bound], fraction: str) -> list[str]:
    """Numbers such as 1.5e-07, for each power of ten that lies wholly within the bounds."""

    def allowed(number: Decimal) -> bool:
        return all(number < bound.value if bound.upper else number > bound.value for bound in bounds)

    options = []
    for sign in ("", "-"):
        ends = {power for power in (*_EXPONENTS, _EXPONENTS.stop) if allowed(Decimal(f"{sign}1e{power}"))}
        powers = [power for power in _EXPONENTS if power in ends and power + 1 in ends]
        for mark, sizes in ((r"\+?", [p for p in powers if p >= 0]), ("-", [-p for p in powers if p < 0])):
            if sizes:
                options.append(f"/{sign}[1-9]{fraction}[eE]{mark}({_two_digits(min(sizes), max(sizes))})/")
    return options


def _two_digits(low: int, high: int) -> str:
    def units(tens: int) -> str:
        return f"{tens or '0?'}[{max(low - 10 * tens, 0)}-{min(high - 10 * tens, 9)}]"

    first, last = low // 10, high // 10
    between = [f"[{first + 1}-{last - 1}][0-9]"] if last - first > 1 else []
    return "|".join([*map(units, sorted({first, last})), *between])


def _by_llguidance(shape: Shape, step: Fraction, has_exceptions: bool) -> str:
    """Divisibility by 3, say, has no short regex, but llguidance's JSON compiler has an automaton for it."""
    origin = [fact.origin for fact in shape.all(Multiple) if fact.wanted][-1]
    if has_exceptions:
        raise origin.refusal(
            "multipleOf", "cannot be combined with excluded numbers; list the values in enum"
        )
    # llguidance finds the step's digits by this very loop, whose rounding can make them wrong.
    digits, places = float(step), 0
    while not digits.is_integer():
        digits, places = digits * 10, places + 1
    if digits > _LARGEST_STEP or places > 8 or Fraction(int(digits), 10**places) != step:
        raise origin.refusal("multipleOf", "has too many digits to enforce; use a rounder step")
    schema: dict[str, object] = {"type": "number" if places else "integer", "multipleOf": float(step)}
    largest = _LARGEST_EXACT // 10**places
    schema |= {"minimum": float(-largest), "maximum": float(largest)}
    for bound in filter(None, _bounds(shape)):
        value = _nearest_multiple(bound, step)
        if value < -largest if bound.upper else value > largest:
            raise origin.refusal("multipleOf", f"cannot be enforced beyond {largest}; move the bounds")
        # Half a step outside, because its ranges mistreat trailing zeros on the bound itself.
        if bound.upper:
            value += step / 2
        elif value:
            value -= step / 2
        value = max(-largest, min(value, largest))
        schema["maximum" if bound.upper else "minimum"] = float(value)
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
