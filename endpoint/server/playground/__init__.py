"""The /playground page: static files, served as one document."""

import base64
import hashlib
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse

_STATIC = Path(__file__).parent / "static"
# These are joined into one module, so each can use what another declares. The last one starts the page.
_SCRIPTS = ("dom", "examples", "drafts", "request", "editor", "answer", "quotes", "odds", "questions", "page")


def add_playground(app: FastAPI) -> None:
    style = _read("page.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    page = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    page = page.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    # The browser then runs only this script and talks only to this server, whatever a model writes.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )

    @app.get("/playground", tags=["Operation"], response_class=HTMLResponse)
    async def playground() -> HTMLResponse:
        """A page for trying prompts, grammars and questions."""
        return HTMLResponse(page, headers={"content-security-policy": policy, "cache-control": "no-cache"})


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
