"""`EndpointHandler` as an engine of the speed benchmark."""

import time

import torch

from endpoint import EndpointHandler
from endpoint.events import Failed, Token

DESCRIBED = ("version", "dtype", "quantization", "engine", "compile", "native", "packed_layers")


class Ours:
    def __init__(self, model, threads, settings):
        torch.set_num_threads(threads)
        self._handler = EndpointHandler(model, **{"device": "cpu"} | settings)
        self._settings = settings

    def describe(self):
        info = self._handler.info()
        facts = {name: info[name] for name in DESCRIBED if name in info} | self._settings
        return ", ".join(f"{name} {value}" for name, value in facts.items())

    def generate(self, job):
        samples = []
        for prompt, reply in zip(job.prompts, self._handler(_payload(job)), strict=True):
            if reply[0]["details"]["prompt_tokens"] != len(prompt.ids):
                raise RuntimeError("the handler built another prompt than the peers were given")
            samples += reply
        tokens = sum(sample["details"]["generated_tokens"] for sample in samples)
        return [sample["generated_text"] for sample in samples], tokens

    def scored_tokens(self, job):
        tokens = self._handler(_payload(job))[0][0]["details"]["tokens"]
        return [(token["id"], token["logprob"]) for token in tokens]

    def seconds_per_step(self, job):
        """Counted from when every stream has its first token, so that no prefill is in it."""
        started, start, later_tokens = set(), None, 0
        for event in self._handler.stream(_payload(job)):
            if isinstance(event, Failed):
                raise event.error
            if not isinstance(event, Token):
                continue
            now = time.perf_counter()
            if start is not None:
                later_tokens += 1
                continue
            started.add(event.item)
            if len(started) == len(job.prompts):
                start = now
        if later_tokens < len(job.prompts) * (job.tokens - 1) / 2:
            raise RuntimeError("the streams did not run side by side; does the pool hold them all?")
        return (now - start) * len(job.prompts) / later_tokens

    def close(self):
        self._handler.close()


def _payload(job):
    payload = job.sampling | {
        "inputs": [prompt.messages for prompt in job.prompts],
        "max_new_tokens": job.tokens,
        "min_new_tokens": None if job.may_end else job.tokens,
        "n": job.samples,
        "seed": job.seed,
        "max_time": 3600,
        "details": True,
    }
    if job.schema:
        payload["grammar"] = {"type": "json", "value": job.schema}
    if job.gbnf:
        # The default for GBNF, asap, learns between rounds, so that they would not be alike.
        payload |= {"grammar": job.gbnf, "alignment": "mask"}
    return payload
