"""Building the kernels for this processor, once for each machine."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from endpoint.errors import UnavailableError

_SOURCES = Path(__file__).parent
_FLAGS = ["-march=native", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fopenmp", "-fPIC"]
# For some processors GCC leaves a short chain of sums unfused, so a row would round differently when alone.
_FLAGS += ["--param=avoid-fma-max-bits=0"]


def kernels() -> ctypes.CDLL:
    found = _load(os.environ.get("CC") or "gcc")
    if isinstance(found, str):
        raise UnavailableError(found)
    return found


def call(name: str, *arguments: object) -> None:
    """Runs an entry point of kernels.c on torch's threads."""
    if getattr(kernels(), name)(*arguments, torch.get_num_threads()):
        raise MemoryError(f"no memory for {name}")


def require_floats(tensor: torch.Tensor, *shape: int) -> None:
    """The kernels get bare addresses, so they would read past the end of anything else."""
    if (
        tensor.dtype != torch.float32
        or not tensor.is_cpu
        or tensor.shape != shape
        or not tensor.is_contiguous()
    ):
        raise ValueError(f"expected contiguous float32 {shape} on the CPU, not {tensor.dtype} {tensor.shape}")


def trim_heap() -> None:
    """Returns freed memory to the system, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@cache
def _load(compiler: str) -> ctypes.CDLL | str:
    try:
        command = [*shlex.split(compiler), *_FLAGS]
        # The predefined macros name the compiler's version and the processor's features.
        digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]) + repr(command).encode())
        for source in sorted(_SOURCES.glob("*.[ch]")):
            digest.update(source.read_bytes())
        name = f"kernels-{digest.hexdigest()[:24]}.so"
        try:
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            return _built(command, home / "grammar-endpoint" / name)
        except (OSError, RuntimeError):
            # There is no home, or the cache cannot be written.
            with tempfile.TemporaryDirectory() as folder:
                return _built(command, Path(folder, name))
    except (OSError, ValueError, subprocess.SubprocessError, UnavailableError) as error:
        return f"building the kernels needs GCC with OpenMP, and {compiler!r} failed: {error}"


def _built(command: list[str], file: Path) -> ctypes.CDLL:
    if not _is_whole(file):
        file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Renamed when whole, since other processes may be starting too.
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            partial = Path(folder, file.name)
            _run([*command, "-shared", str(_SOURCES / "kernels.c"), "-o", str(partial), "-lm"])
            with partial.open("r+b") as built:
                built.write(hashlib.sha256(built.read()).digest())
            partial.replace(file)
    library = ctypes.CDLL(str(file))
    address = ctypes.c_void_p
    size = ctypes.c_int64
    number = ctypes.c_int
    library.run_product.argtypes = (address, address, address, size, address, number)
    library.run_attention.argtypes = (address, address, size, *[address] * 4, number)
    library.run_blocks.argtypes = (address, number)
    library.run_delta_rule.argtypes = (*[address] * 7, size, size, size, number)
    library.run_delta_rule.restype = None
    return library


def _is_whole(file: Path) -> bool:
    """A build ends with its own digest, because loading a truncated library kills the process."""
    data = file.read_bytes() if file.exists() else b""
    return data[-32:] == hashlib.sha256(data[:-32]).digest()


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, timeout=300, stdin=subprocess.DEVNULL)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise UnavailableError(next((line for line in lines if "error" in line), f"status {done.returncode}"))
    return done.stdout
