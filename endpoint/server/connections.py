"""uvicorn, with limits on connections. By itself it keeps any number of silent ones, for ever."""

import asyncio
import logging
import sys
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.types import ASGIApp

from endpoint.dialects import tgi
from endpoint.dialects.exchange import Fault
from endpoint.server.faults import encode
from endpoint.settings import Settings

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

log = logging.getLogger("endpoint.server")

# Files that the process needs besides its connections.
_SPARE_FILES = 256
_LINGER_SECONDS = 0.5


def uvicorn_config(app: ASGIApp, settings: Settings, **options: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_limited_protocol(_room_for(settings.max_connections), settings.max_client_wait),
        ws="none",
        # Ours says more, and leaves out the URL.
        access_log=False,
        log_config=None,
        timeout_keep_alive=settings.max_client_wait,  # type: ignore[arg-type]
        timeout_graceful_shutdown=settings.drain_time,  # type: ignore[arg-type]
        **options,
    )


def _room_for(connections: int) -> int:
    """A process that is out of files can refuse nobody, and many start with a limit of 1,024."""
    if sys.platform == "win32":
        return connections
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Those that are about to be refused are open too.
    wanted = 2 * connections + _SPARE_FILES
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    room = min(connections, max(files - _SPARE_FILES, files // 2))
    if room < connections:
        log.info("max_connections is cut to %d, to fit the limit on open files", room)
    return room


def _refusal(limit: int) -> bytes:
    fault = Fault("overloaded", 503, f"there are over max_connections ({limit}) connections; try again later")
    body = encode(tgi.WIRE.error(fault)[1])
    head = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    return head + b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def _limited_protocol(limit: int, patience: float) -> type[asyncio.Protocol]:
    refusal = _refusal(limit)
    # Those that count towards the limit, in the order in which they were opened or last answered.
    admitted: dict[Any, None] = {}

    class Limited(AutoHTTPProtocol):
        _timer: asyncio.TimerHandle | None = None
        _is_refused = False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            admitted[self] = None
            self._restart_timer()
            if len(admitted) > limit:
                # The newcomer is itself idle, so it is refused only if all the others are in use.
                next(each for each in admitted if each._is_idle and not each._unsent)._refuse()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            admitted.pop(self, None)
            if self._timer is not None:
                self._timer.cancel()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self in admitted:
                admitted[self] = admitted.pop(self)
                self._restart_timer()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._restart_timer()

        @property
        def _is_idle(self) -> bool:
            """No request has begun, or its headers are still on the way."""
            return self.cycle is None or self.cycle.response_complete

        @property
        def _unsent(self) -> int:
            return self.transport.get_write_buffer_size()

        def _restart_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_later(patience, self._drop_if_stalled, self._unsent)

        def _drop_if_stalled(self, unsent_before: int) -> None:
            waits_for_client = self._is_idle or self.flow.write_paused
            if waits_for_client and self._unsent == unsent_before:
                self.transport.abort()
            else:
                self._restart_timer()

        def _refuse(self) -> None:
            del admitted[self]
            if self.transport.is_closing():
                return
            self._is_refused = True
            self.transport.write(refusal)
            self.transport.write_eof()
            # Closing on a request that is unread would reset the connection, and lose the refusal.
            self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

        def data_received(self, data: bytes) -> None:
            if not self._is_refused:
                super().data_received(data)

    return Limited
