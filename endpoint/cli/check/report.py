"""The lines that a check prints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from endpoint.errors import RequestError, SetupError

_LABEL_WIDTH = 14


class Report:
    """Prints as it goes, because loading weights can take minutes."""

    def __init__(self) -> None:
        self.problems = 0
        self._warned: set[str] = set()

    def fact(self, label: str, text: str) -> None:
        indented = text.replace("\n", "\n" + " " * _LABEL_WIDTH)
        print(f"{label:<{_LABEL_WIDTH}}{indented}", flush=True)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.fact("warning", text)

    def problem(self, text: str) -> None:
        self.problems += 1
        self.fact("error", text)

    def verdict(self) -> str:
        counts = ((self.problems, "problem"), (len(self._warned), "warning"))
        return ", ".join(f"{count or 'no'} {noun}{'s' * (count != 1)}" for count, noun in counts)

    @contextmanager
    def section(self) -> Iterator[None]:
        """Inside, the package's logged warnings join the report, and its errors end only the section."""
        handler, logger = _Warnings(self), logging.getLogger("endpoint")
        logger.addHandler(handler)
        try:
            yield
        except (RequestError, SetupError) as error:
            self.problem(str(error))
        finally:
            logger.removeHandler(handler)


class _Warnings(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report.warn(record.getMessage())
