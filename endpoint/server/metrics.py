"""Prometheus metrics, under TGI's names where it has one, so that its dashboards keep working."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from endpoint.events import Event, Finished, Started, Token

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)
_TOKENS = tuple(2**power for power in range(18))
_LABELS = {True: "true", False: "false", None: "unchecked"}
_TGI_COUNTER = re.compile(rb"^((?:# HELP |# TYPE )?tgi_\w+)_total(.*\n)", re.MULTILINE)
_GAUGES = {
    "tgi_queue_size": ("queued", "Sequences waiting to run"),
    "tgi_batch_current_size": ("running", "Sequences running"),
    "endpoint_cache_slots_used": ("slots_used", "Tokens in the key/value cache"),
    "endpoint_cache_slots_total": ("slots_total", "Tokens that the key/value cache can hold"),
}
_COUNTERS = {
    "endpoint_forward_passes": ("forward_passes", "Steps of the model"),
    "endpoint_prompt_tokens": ("prompt_tokens", "Tokens in the prompts that were started"),
    "endpoint_computed_tokens": ("computed_tokens", "Tokens that went through the model"),
    "endpoint_prefix_hit_tokens": ("reused_tokens", "Tokens that were found in the key/value cache instead"),
    "endpoint_drafted_tokens": ("drafted_tokens", "Tokens that were proposed ahead of the model"),
    "endpoint_accepted_draft_tokens": (
        "accepted_draft_tokens",
        "Those of them that the model went on to choose",
    ),
}


class Tally:
    """One request's counts and times."""

    def __init__(self, observe_gap: Callable[[float], None]) -> None:
        self.began = time.perf_counter()
        self.submitted: float | None = None
        self.first_token: float | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.started: Started | None = None
        self.finished: list[Finished] = []
        self._observe_gap = observe_gap
        self._last_tokens: dict[tuple[int, int], float] = {}

    def note(self, event: Event) -> None:
        if isinstance(event, Token):
            now = time.perf_counter()
            self.first_token = self.first_token or now
            sample = (event.item, event.index)
            if sample in self._last_tokens:
                self._observe_gap(now - self._last_tokens[sample])
            self._last_tokens[sample] = now
        elif isinstance(event, Started):
            self.started = self.started or event
            self.prompt_tokens += event.prompt_tokens
        elif isinstance(event, Finished):
            self.generated_tokens += event.generated_tokens
            self.finished.append(event)

    def figures(self, outcome: str) -> dict[str, object]:
        """For the request's line in the log."""
        verdicts = [sample.valid for sample in self.finished if sample.valid is not None]
        figures: dict[str, object] = {
            "outcome": "invalid" if outcome == "ok" and not all(verdicts) else outcome,
            "prompt_tokens": self.prompt_tokens,
            "generated_tokens": self.generated_tokens,
        }
        if self.first_token is not None:
            figures["first_token_seconds"] = f"{self.first_token - self.began:.3f}"
        if self.started is not None:
            figures["adapter"] = self.started.adapter
            figures["weights"] = self.started.fingerprint[:12]
        if self.finished:
            figures["finish_reason"] = ",".join(sorted({sample.finish_reason for sample in self.finished}))
        if verdicts:
            figures["valid"] = _LABELS[all(verdicts)]
        return figures

    def answered_by(self) -> dict[str, str]:
        """Headers, for the protocols whose replies have no place for this."""
        if self.started is None:
            return {}
        return {"x-adapter": quote(self.started.adapter), "x-fingerprint": self.started.fingerprint}

    def seconds(self) -> dict[str, float]:
        """As in TGI, the queue ends where the prefill begins."""
        now = time.perf_counter()
        admitted = self.started.admitted_at if self.started else now
        # The model's thread may take a request before the thread that submitted it has noted the time.
        submitted = min(self.submitted or now, admitted)
        return {
            "total": now - self.began,
            "validation": submitted - self.began,
            "queue": admitted - submitted,
            "inference": now - admitted,
            "per_token": (now - admitted) / max(self.generated_tokens, 1),
        }

    def headers(self) -> dict[str, str]:
        names = {"per_token": "x-time-per-token"}
        times = {
            names.get(name, f"x-{name}-time"): round(value * 1000) for name, value in self.seconds().items()
        }
        counts = {"x-prompt-tokens": self.prompt_tokens, "x-generated-tokens": self.generated_tokens}
        return {name: str(value) for name, value in (counts | times).items()} | self.answered_by()


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, (key, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(name, meaning, stats.get(key, 0))
        for name, (key, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(name, meaning, stats.get(key, 0))


class Metrics:
    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_EngineCollector(stats))
        counter = partial(Counter, registry=registry)
        seconds = partial(Histogram, buckets=_SECONDS, registry=registry)
        tokens = partial(Histogram, buckets=_TOKENS, registry=registry)
        self._requests = counter("tgi_request_count", "Requests to generate")
        self._successes = counter("tgi_request_success", "Requests answered in full")
        self._failures = counter("tgi_request_failure", "Other requests, by cause", ["err"])
        self._input = tokens("tgi_request_input_length", "Prompt tokens of a request")
        self._output = tokens("tgi_request_generated_tokens", "Generated tokens of a request")
        self._times = {
            "total": seconds("tgi_request_duration", "Seconds from arrival to the last token"),
            "validation": seconds("tgi_request_validation_duration", "Seconds spent reading and checking"),
            "queue": seconds("tgi_request_queue_duration", "Seconds spent waiting for a place in the batch"),
            "inference": seconds(
                "tgi_request_inference_duration", "Seconds from the prefill to the last token"
            ),
            "per_token": seconds(
                "tgi_request_mean_time_per_token_duration", "Those seconds for each generated token"
            ),
        }
        self._replies = counter("endpoint_replies", "Finished samples", ["adapter", "finish_reason", "valid"])
        self._aligned = counter(
            "endpoint_aligned_samples", "Samples of the aligned methods", ["method", "exact"]
        )
        self._attempts = counter(
            "endpoint_aligned_attempts", "Attempts or particles spent on them", ["method"]
        )
        self._first_token = seconds(
            "endpoint_time_to_first_token_seconds", "Seconds from a request's arrival to its first token"
        )
        self._gaps = seconds(
            "endpoint_time_between_tokens_seconds", "Seconds from each token of a sample to its next"
        )

    def begin(self) -> Tally:
        self._requests.inc()
        return Tally(self._gaps.observe)

    def record(self, tally: Tally, outcome: str) -> None:
        if tally.first_token is not None:
            self._first_token.observe(tally.first_token - tally.began)
        if tally.started is not None:
            for sample in tally.finished:
                self._count(tally.started.adapter, sample)
        if outcome != "ok":
            self._failures.labels(outcome).inc()
            return
        self._successes.inc()
        self._input.observe(tally.prompt_tokens)
        self._output.observe(tally.generated_tokens)
        for name, value in tally.seconds().items():
            self._times[name].observe(value)

    def _count(self, adapter: str, sample: Finished) -> None:
        self._replies.labels(adapter, sample.finish_reason, _LABELS[sample.valid]).inc()
        if aligned := sample.alignment:
            self._aligned.labels(aligned.method, _LABELS[aligned.exact]).inc()
            self._attempts.labels(aligned.method).inc(aligned.attempts)

    def render(self) -> bytes:
        # TGI's counters lack the suffix that is Prometheus's convention, so they go by both names.
        text = generate_latest(self._registry)
        return text + b"".join(start + end for start, end in _TGI_COUNTER.findall(text))
