"""What each `format` means, as a pattern or a range."""

from functools import cache

from endpoint.grammar.limits import Budget
from endpoint.grammar.regex import Group, parse_regex
from endpoint.settings import Settings

_HEX = "[0-9a-fA-F]"
# Bounded, or a model in a loop would write nothing but digits.
_DIGITS = "[0-9]{1,30}"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
# No leap seconds: most parsers refuse them.
_TIME = rf"{_CLOCK}:[0-5][0-9](\.{_DIGITS})?([zZ]|[+-]{_CLOCK})"
# RFC 3339 lets no unit be skipped between two others.
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", _DIGITS)

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_WORD = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_WORD}:{_WORD}|{_IPV4})"
_AFTER_GAP = [*(f"({_WORD}:){{{count}}}{_LAST_TWO}" for count in range(4, -1, -1)), _WORD, ""]
_SHORTENED = "|".join(f"(({_WORD}:){{0,{most}}}{_WORD})?::{end}" for most, end in enumerate(_AFTER_GAP))
_IPV6 = f"(({_WORD}:){{6}}{_LAST_TWO}|::({_WORD}:){{5}}{_LAST_TWO}|{_SHORTENED})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
# No pattern can tell valid Punycode from invalid, so a label may not start with xn--. IDNA reserves every
# label with two hyphens there. Both are spelled out, as a lookahead is too slow beside a limit on length.
_LETTER = "[a-zA-Z0-9]"
_INNER = "[a-zA-Z0-9-]"
_UNRESERVED = (
    f"{_LETTER}({_INNER}{{0,2}}{_LETTER}|{_INNER}({_LETTER}-|{_INNER}{_LETTER}){_INNER}{{0,58}}{_LETTER})?"
)
_NOT_PUNYCODE = f"{_UNRESERVED}|([a-wyzA-WYZ0-9]{_INNER}|[xX][a-mo-zA-MO-Z0-9-])--{_INNER}{{0,58}}{_LETTER}"
_HOSTNAME = rf"({_NOT_PUNYCODE})(\.({_NOT_PUNYCODE}))*"

_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_POINTER = "(/([^/~]|~[01])*)*"
_COUNT = "(0|[1-9][0-9]{0,29})"
_STAGE = f"({_COUNT}|[0-9]*[a-zA-Z-][0-9a-zA-Z-]*)"
_SEMVER = rf"{_COUNT}\.{_COUNT}\.{_COUNT}(-{_STAGE}(\.{_STAGE})*)?(\+[0-9a-zA-Z-]+(\.[0-9a-zA-Z-]+)*)?"


def _email(letters: str) -> str:
    """RFC 5321, with `letters` as further characters before the @."""
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~{letters}-]+"
    return rf"(?=[^@]{{1,64}}@){atom}(\.{atom})*@({_HOST}|\[({_IPV4}|IPv6:{_IPV6})\])"


def _address(letters: str, relative: bool) -> str:
    """RFC 3986, with `letters` as further unreserved characters."""

    def one(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    authority = rf"//({one(':')}*@)?(\[{_IPV6}\]|{one('')}*)(:[0-9]*)?"
    segments = f"(/{one(':@/')}*)?"
    rooted = f"{authority}{segments}|/({one(':@')}{one(':@/')}*)?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{one(':@')}{one(':@/')}*)?"
    if relative:
        start = f"({start}|{rooted}|({one('@')}+{segments})?)"
    return rf"{start}(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


def _network(prefix: int) -> str:
    """An IPv4 network has no bit set past its prefix."""
    whole, bits = divmod(prefix, 8)
    partial = f"({'|'.join(map(str, range(0, 256, 256 >> bits)))})"
    return r"\.".join([*[_OCTET] * whole, partial, *"000"][:4]) + f"/{prefix}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_INTERNATIONAL = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_EMAIL = _email("")
_IPV4_NETWORK = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_IPV6_NETWORK = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _email(_INTERNATIONAL),
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "hostname": _HOSTNAME,
    "host-name": _HOSTNAME,
    "idn-hostname": rf"{_UNRESERVED}(\.{_UNRESERVED})*",
    "ipv4": _IPV4,
    "ip-address": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4network": "|".join([_IPV4, *map(_network, range(33))]),
    "ipv4interface": _IPV4_NETWORK,
    "ipv6interface": _IPV6_NETWORK,
    "ipvanyinterface": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "uri": _address("", relative=False),
    "url": _address("", relative=False),
    "uri-reference": _address("", relative=True),
    "iri": _address(_INTERNATIONAL, relative=False),
    "iri-reference": _address(_INTERNATIONAL, relative=True),
    "uuid": _uuid(_HEX, _HEX),
    "guid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "json-pointer": _POINTER,
    "relative-json-pointer": f"{_COUNT}(#|{_POINTER})",
    "byte": _BASE64,
    "base64": _BASE64,
    "base64url": r"([\w-]{4})*([\w-]{2}(==)?|[\w-]{3}=?)?",
    "semver": _SEMVER,
    "fraction": rf"-?{_COUNT}(/[1-9]({_DIGITS})?|\.{_DIGITS})?",
}

PATTERNS = {name: f"^({body})$" for name, body in _BODIES.items()}
MAX_LENGTHS = {"hostname": 253, "host-name": 253, "idn-hostname": 253, "email": 254, "idn-email": 254}
RANGES = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)}
RANGES |= {f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}
# These say how a value is used or shown, and rule out no text.
LABELS = frozenset(
    {"binary", "password", "path", "file-path", "directory-path", "text", "textarea", "string", "markdown"}
)


def parsed(pattern: str) -> Group | None:
    """None unless it is a format's pattern. Those are long and recur, so each is read once."""
    return _parsed(pattern) if pattern in PATTERNS.values() else None


@cache
def _parsed(pattern: str) -> Group:
    return parse_regex(pattern, Budget(Settings()), in_schema=True)
