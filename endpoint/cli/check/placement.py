"""Where on Inference Endpoints a deployment can run, and the command that puts it there."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from endpoint.cli.check.hosts import HF_SERVE, TOOLKIT, Host
from endpoint.cli.check.machines import USUAL_MACHINE, MemoryNeeds
from endpoint.model.precision import named_device, named_dtype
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


@dataclass(frozen=True)
class Placement:
    settings: Settings
    # For each host, why it cannot load the deployment, or None.
    obstacles: dict[Host, str | None]
    # None if the model's size is not known.
    needs: MemoryNeeds | None

    def hosts(self) -> str:
        lines = []
        for host, obstacle in self.obstacles.items():
            if obstacle:
                lines.append(f"{host.name} cannot load it: {obstacle}")
            elif host is HF_SERVE:
                lines.append(f"{host.name} can load it, given the variable TRUST_REMOTE_CODE=1")
            else:
                lines.append(f"{host.name} can load it")
        return "\n".join([*lines, "this project's own image can load it"])

    def gpus(self) -> str | None:
        if self.needs is None:
            return None
        return "\n".join(map(str, self.needs.fits()))

    def command(self, folder_name: str, repo: str | None) -> str:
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
    obstacles = {host: host.obstacle(config, adapter_configs) for host in (TOOLKIT, HF_SERVE)}
    is_quantized = settings.quantization in ("4bit", "8bit") or bool(config.get("quantization_config"))
    if is_quantized and _needs_cpu(settings) and not obstacles[TOOLKIT]:
        obstacles[TOOLKIT] = f"its transformers {TOOLKIT.transformers} quantizes only on a GPU"
    return Placement(settings, obstacles, needs)


def quoted_repo(folder_name: str, repo: str | None) -> str:
    return shlex.quote(repo or f"YOUR_NAME/{_endpoint_name(folder_name)}")


def _endpoint_name(repo: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", repo.rpartition("/")[2].lower())
    return name[:32].strip("-") or "endpoint"


def _needs_cpu(settings: Settings) -> bool:
    return named_device(settings.device) == "cpu" or settings.native == "on"
