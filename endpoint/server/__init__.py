"""The HTTP server: the handler's, TGI's, OpenAI's, FauxPilot's and LLaVA's routes over one service."""

from endpoint.server.app import create_app

__all__ = ["create_app"]
