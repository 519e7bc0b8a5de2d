"""Fetching an image URL from a host that the deployment allows."""

import http.client
import re
import socket
import threading
import time
from contextlib import closing, suppress
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from endpoint.errors import RequestError
from endpoint.settings import Settings
from endpoint.values import shown

_SECONDS = 10.0
_REDIRECTS = 5
_PORTS = {"http": 80, "https": 443}


def download(url: str, field: str, settings: Settings) -> bytes:
    """Errors never quote the URL, which may hold a token."""
    if not settings.image_hosts:
        reason = "is a URL, and fetching is off; send base64 or a data URL, or list its host in image_hosts"
        raise RequestError(field, reason)
    deadline = time.monotonic() + _SECONDS
    try:
        for _ in range(_REDIRECTS + 1):
            target = urlsplit(url)
            if not _is_allowed(target, settings.image_hosts):
                place = shown(f"{target.scheme}://{target.netloc.rpartition('@')[2]}")
                raise RequestError(
                    field, f"leads to {place}, which is not in image_hosts; send base64 instead"
                )
            body, location = _get(target, deadline, field, settings.max_image_bytes)
            if time.monotonic() >= deadline:
                raise TimeoutError
            if location is None:
                return body
            url = urljoin(url, location)
        cause = f"more than {_REDIRECTS} redirects"
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = f"it took over {_SECONDS:g} s" if time.monotonic() >= deadline else type(error).__name__
    raise RequestError(field, f"could not be fetched ({cause}); check the URL, or send base64")


def _is_allowed(target: SplitResult, hosts: tuple[str, ...]) -> bool:
    host = target.hostname or ""
    if target.scheme not in _PORTS or not re.fullmatch(r"[a-z0-9._:-]+", host):
        return False
    name = f"[{host}]" if ":" in host else host
    names = (name, f"{name}:{target.port or _PORTS[target.scheme]}")
    return any(
        name.endswith(entry[1:]) if entry.startswith("*.") else name == entry
        for entry in map(str.lower, hosts)
        for name in names
    )


def _get(target: SplitResult, deadline: float, field: str, limit: int) -> tuple[bytes, str | None]:
    """The body, or where a redirect points. It connects to the very host that was checked."""
    kind = http.client.HTTPSConnection if target.scheme == "https" else http.client.HTTPConnection
    port, seconds = target.port or _PORTS[target.scheme], max(deadline - time.monotonic(), 0.001)
    with closing(kind(target.hostname or "", port, timeout=seconds)) as connection:
        connection.connect()
        # A socket's timeout starts again with every byte, so a slow sender needs cutting off.
        timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        timer.start()
        try:
            path = (target.path or "/") + (f"?{target.query}" if target.query else "")
            headers = {"User-Agent": "grammar-endpoint", "Accept": "image/png, image/jpeg, image/webp"}
            connection.request("GET", quote(path, safe="%/?&=+:;,@!$'()*[]~"), headers=headers)
            with connection.getresponse() as response:
                if response.status in (301, 302, 303, 307, 308) and response.getheader("Location"):
                    return b"", response.getheader("Location")
                if response.status != 200:
                    raise RequestError(field, f"could not be fetched (HTTP {response.status}); check the URL")
                if (response.length or 0) > limit or len(body := response.read(limit + 1)) > limit:
                    raise RequestError(field, f"is too large: max_image_bytes is {limit}; use a smaller file")
                return body, None
        finally:
            timer.cancel()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
