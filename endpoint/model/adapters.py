"""Choosing among the adapters over one base model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from endpoint.errors import RequestError
from endpoint.model.loaded import BASE


class NoAdapters:
    default = BASE
    names: tuple[str, ...] = (BASE,)
    mixable = True
    adds_tokens = False

    def resolve(self, name: str | None) -> str:
        if name is None:
            return self.default
        if name not in self.names:
            raise RequestError(
                "adapter_id", f"{name[:100]!r} is not known; use one of: {', '.join(self.names)}"
            )
        return name

    def applied(self, rows: Sequence[str]) -> AbstractContextManager[None]:
        return nullcontext()
