"""Where on Inference Endpoints a deployment can run, and the command that puts it there."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.models.auto import modeling_auto

from endpoint.cli.check.hosts import HF_SERVE, TOOLKIT, Host, has_own_code
from endpoint.cli.check.machines import USUAL_MACHINE, MemoryNeeds
from endpoint.model import compat
from endpoint.model.llava import is_original_llava
from endpoint.model.precision import named_device, named_dtype
from endpoint.model.prequantized import Prequantized, read_prequantized
from endpoint.model.sources import ADAPTER_CONFIG, MODEL_CONFIG, Source
from endpoint.settings import Settings

_STOCK = """\
hf endpoints deploy {name} --repo {repo} --framework pytorch --task custom \\
  {machine} --region us \\
  --env TRUST_REMOTE_CODE=1"""
_OWN_IMAGE = """\
docker build --platform linux/amd64 --tag REGISTRY/grammar-endpoint .  # in a checkout of grammar-endpoint
docker push REGISTRY/grammar-endpoint
hf endpoints deploy {name} --repo {repo} --framework custom \\
  --custom-image REGISTRY/grammar-endpoint --port 8080 --health-route /health \\
  {machine} --region us"""
# The platform's CPU machines have 2 GB for each core.
_CPU_CORES = (4, 8, 16)
_BYTES_PER_CORE = 2e9
# Weights that are stored in any other way need a package that no image has.
_BUILT_IN_QUANTIZATION = ("4bit", "8bit", "fp8")
# The types of model that generate text under the installed transformers.
_TYPES_KNOWN_HERE = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


@dataclass(frozen=True)
class Placement:
    settings: Settings
    # For each host, why it cannot load the deployment, or None.
    obstacles: dict[Host, str | None]
    # None if the model's size is not known.
    needs: MemoryNeeds | None
    stored: Prequantized | None
    # Why not even this project's own image can be expected to load it.
    fault: str | None

    def hosts(self) -> str:
        if self.fault:
            return f"none is known to load it: {self.fault}"
        lines = []
        for host, obstacle in self.obstacles.items():
            can_load = self._can_load(old_stack=host is TOOLKIT)
            if obstacle:
                lines.append(f"{host.name} cannot load it: {obstacle}")
            elif host is HF_SERVE:
                lines.append(f"{host.name} {can_load}, given the variable TRUST_REMOTE_CODE=1")
            else:
                lines.append(f"{host.name} {can_load}")
        return "\n".join([*lines, f"this project's own image {self._can_load(old_stack=False)}"])

    def _can_load(self, old_stack: bool) -> str:
        if self.stored is None or self.stored.method in _BUILT_IN_QUANTIZATION:
            return "can load it"
        # Without that package, MXFP4 weights are expanded to four times their size.
        names = ("kernels",) if self.stored.method == "mxfp4" else self.stored.packages(old_stack)
        packages = " and ".join(names) or f"the package for {self.stored.method} weights"
        return f"can load it only if you add {packages} to requirements.txt"

    def gpus(self) -> str | None:
        if self.needs is None:
            return None
        return "\n".join(map(str, self.needs.fits()))

    def command(self, folder_name: str, repo: str | None) -> str:
        if self.fault:
            return f"Not as it is: {self.fault}."
        machine = self._machine_flags()
        if machine is None:
            return "None of the platform's machines holds this model; try quantization = 4bit on a GPU."
        template = _OWN_IMAGE if self.obstacles.get(TOOLKIT) else _STOCK
        name = _endpoint_name(repo or folder_name)
        return template.format(name=name, repo=quoted_repo(folder_name, repo), machine=machine)

    def _machine_flags(self) -> str | None:
        if not _needs_cpu(self.settings):
            machine = self.needs.recommended() if self.needs else USUAL_MACHINE
            return machine.flags if machine else None
        itemsize = getattr(named_dtype(self.settings.dtype), "itemsize", 4)
        weights = self.needs.weights.size(itemsize, self.settings.quantization) if self.needs else 0
        # Half of the memory is left for the libraries, the keys and values, and the loading itself.
        cores = next((count for count in _CPU_CORES if 2 * weights <= count * _BYTES_PER_CORE), None)
        return f"--accelerator cpu --instance-type intel-spr --instance-size x{cores}" if cores else None


def place(
    base: Source | None, adapters: Sequence[Source], settings: Settings, needs: MemoryNeeds | None
) -> Placement:
    """Without `base`, the hosts are judged by the adapters alone."""
    config = base.json(MODEL_CONFIG) if base else {}
    adapter_configs = [adapter.json(ADAPTER_CONFIG) for adapter in adapters]
    obstacles = {
        host: host.obstacle(config, adapter_configs, settings.trust_remote_code)
        for host in (TOOLKIT, HF_SERVE)
    }
    stored = read_prequantized(base) if base else None
    is_quantized = settings.quantization in ("4bit", "8bit") or stored is not None
    if is_quantized and _needs_cpu(settings) and not obstacles[TOOLKIT]:
        obstacles[TOOLKIT] = f"its transformers {TOOLKIT.transformers} quantizes only on a GPU"
    return Placement(settings, obstacles, needs, stored, _fault(config, stored, settings))


def _fault(config: Mapping[str, Any], stored: Prequantized | None, settings: Settings) -> str | None:
    if stored and stored.fault:
        return stored.fault
    model_type = config.get("model_type")
    if not model_type or is_original_llava(config) or model_type in _TYPES_KNOWN_HERE | HF_SERVE.model_types:
        return None
    if has_own_code(config):
        return None if settings.trust_remote_code else "it runs code of its own; set trust_remote_code"
    return f"transformers {compat.VERSION} cannot generate text with {model_type} models"


def quoted_repo(folder_name: str, repo: str | None) -> str:
    return shlex.quote(repo or f"YOUR_NAME/{_endpoint_name(folder_name)}")


def _endpoint_name(repo: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", repo.rpartition("/")[2].lower())
    return name[:32].strip("-") or "endpoint"


def _needs_cpu(settings: Settings) -> bool:
    return named_device(settings.device) == "cpu" or settings.native == "on"
