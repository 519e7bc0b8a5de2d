"""Loads the model, and says how it would be served and whether its adapters and a prompt work."""

import json
from dataclasses import replace
from typing import Any

import torch

from endpoint.cli.check.report import Report
from endpoint.errors import SetupError
from endpoint.events import collect
from endpoint.model.adapters import BASE
from endpoint.model.adapters.proof import probe_logits
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.request import Request
from endpoint.runners.check import plain_logits
from endpoint.service import Service
from endpoint.settings import Settings

# A token that only one of two compared models has gets a logit far below this in the other.
_ABSENT_LOGIT = -5000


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
        # From here the model is this thread's.
        service.close()
    _try_adapters(service.loaded, service.prompter.probe(), report)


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


def _try_adapters(loaded: LoadedModel, pictured: Prompt | None, report: Report) -> None:
    names = loaded.adapters.names
    plain = _logits(loaded, names[-1], pictured)
    if not plain.isfinite().any():
        raise SetupError("the model's logits are not finite; set dtype to float32, or check its weights")
    for name in names:
        if BASE not in names:
            report.fact("logits", f"{name} changes the base's own weights, so the two cannot be compared")
        elif name != BASE:
            _compare(name, _logits(loaded, name, pictured), plain, report)


def _compare(name: str, adapted: torch.Tensor, plain: torch.Tensor, report: Report) -> None:
    in_adapted, in_plain = adapted > _ABSENT_LOGIT, plain > _ABSENT_LOGIT
    if change := float((adapted - plain).where(in_adapted & in_plain, 0).abs().max()):
        report.fact("logits", f"the adapter {name} changes the logits, by up to {change:.3g}")
    elif (in_adapted & ~in_plain).any():
        report.warn(f"the adapter {name} adds tokens but changes no other logit; see that it was trained")
    else:
        report.problem(f"the adapter {name} does not change the logits; use a trained checkpoint")


def _logits(loaded: LoadedModel, adapter: str, pictured: Prompt | None) -> torch.Tensor:
    with torch.inference_mode():
        if pictured is not None:
            return plain_logits(loaded, list(pictured.ids), adapter, dict(pictured.media))[-1].float()
        with loaded.adapters.applied([adapter]):
            return probe_logits(loaded.model)[:, -1].float()
