"""Loads the model, and says how it would be served and whether its adapters and a prompt work."""

import json
from dataclasses import replace
from typing import Any

import torch

from endpoint.cli.check.report import Report
from endpoint.events import collect
from endpoint.model.adapters import BASE
from endpoint.model.adapters.proof import probe_logits, require_finite
from endpoint.model.adapters.registry import AdapterRegistry
from endpoint.request import Request
from endpoint.service import Service
from endpoint.settings import Settings


def try_model(path: str, settings: Settings, report: Report, request: Request | None) -> None:
    service = Service(path, replace(settings, compile="off"))
    try:
        info = service.info()
        report.fact("engine", _engine_path(info, settings))
        _describe_formats(info, report)
        if request is not None:
            with report.section():
                _try_request(service, request, report)
    finally:
        service.close()
    loaded = service.loaded
    if loaded.processor is not None:
        # Loading has tried only a text model. The service is closed, so the model is this thread's.
        with torch.inference_mode():
            require_finite(probe_logits(loaded.model, loaded.adapters.proof.picture), loaded.dtype)
    _describe_adapters(loaded.adapters, report)


def _engine_path(info: dict[str, Any], settings: Settings) -> str:
    if info["engine"] != "batching":
        return f"generate, one request at a time, because {info['engine_reason']}"
    path = f"batching, with room for {info['cache_tokens']:,} tokens on this machine"
    if info["device"] != "cpu":
        return path
    # A check never compiles, so what it loaded differs from the deployment in this.
    native = "off: the step is compiled" if settings.compile == "on" else info["native"]
    return f"{path}\nnative CPU kernels {native}"


def _describe_formats(info: dict[str, Any], report: Report) -> None:
    report.fact("triton", info["triton"])
    tools = info["tool_format"]
    if tools == "generic":
        tools = "generic: this project's own prompt and format, which the model was not trained on"
    report.fact("tool format", tools)
    report.fact("reasoning", info["reasoning_format"] or "none found in the template")


def _try_request(service: Service, request: Request, report: Report) -> None:
    (reply,) = collect(service.stream([request]))
    finished = reply.samples[0].finished
    if finished.reasoning_content:
        report.fact("thought", json.dumps(finished.reasoning_content, ensure_ascii=False))
    text = json.dumps(finished.generated_text, ensure_ascii=False)
    report.fact("reply", f"{text}\n{finished.generated_tokens} tokens, ended by {finished.finish_reason}")
    for warning in (*reply.started.warnings, *reply.ended.warnings):
        report.warn(warning)
    if finished.valid is False:
        report.warn("the reply is not valid, as it was cut off; raise max_new_tokens or max_time")


def _describe_adapters(adapters: AdapterRegistry, report: Report) -> None:
    for name in adapters.names:
        if BASE not in adapters.names:
            report.fact("logits", f"{name} changes the base's own weights, so the two cannot be compared")
        elif change := adapters.proof.changes.get(name):
            report.fact("logits", f"the adapter {name} changes the logits, by up to {change:.3g}")
        elif change == 0:
            report.warn(f"the adapter {name} adds tokens but changes no other logit; see that it was trained")
        elif name != BASE:
            report.problem(f"the adapter {name} does not change the logits; use a trained checkpoint")
