"""What the speed benchmark asks of an engine, and what it gets back."""

from dataclasses import dataclass, field

GREEDY = {"temperature": 0}
CHAT = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
UNTRUNCATED = {"temperature": 1.0}


@dataclass(frozen=True)
class Prompt:
    """One chat in the form that each engine takes."""

    messages: list[dict]
    text: str
    ids: list[int]


@dataclass(frozen=True)
class Job:
    """Prompts that arrive together."""

    prompts: list[Prompt]
    tokens: int
    sampling: dict
    seed: int = 0
    # Otherwise every reply has exactly `tokens` tokens, so that all engines do the same work.
    may_end: bool = False
    schema: dict | None = None
    gbnf: str | None = None
    samples: int = 1


@dataclass
class Result:
    """Of one or more jobs, run one after another."""

    seconds: float = 0.0
    tokens: int = 0
    texts: list[str] = field(default_factory=list)
    # Of the engine's process, since it started.
    peak_bytes: int = 0


class UnavailableError(Exception):
    """A peer cannot run here. The message says what it lacks."""
