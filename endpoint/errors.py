"""The errors that callers see."""


class RequestError(ValueError):
    """The request is at fault. The message names the field, the cause and the remedy."""

    def __init__(self, field: str, reason: str, code: str | None = None) -> None:
        """`code` is OpenAI's name for the fault, where its clients act on one."""
        super().__init__(field, reason)
        self.field = field
        self.reason = reason
        self.code = code

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"


class SetupError(ValueError):
    """The settings or the model's files are at fault, so nothing can be served."""


class OverloadedError(RuntimeError):
    """The queue is full or the machine too busy. The same request may succeed later."""


class GenerationError(RuntimeError):
    """The model or the engine failed while serving a well-formed request."""


class UnavailableError(Exception):
    """A faster path cannot run here, or cannot run this model. The message says why."""


def first_line(error: BaseException) -> str:
    """Its kind, and the start of what it says."""
    said = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {said}"
