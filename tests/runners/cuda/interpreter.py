"""Triton's interpreter, made fast enough for whole models and able to run in a stand-in for CUDA graphs."""

import ctypes
import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from triton.runtime import interpreter

from tests.device import Tape


def speed_up():
    """The interpreter patches Triton's language anew at every call, which is most of its time."""
    # It finds the language among a function's globals.
    interpreter._patch_lang(speed_up)
    interpreter._patch_lang(tl.standard.cdiv.fn)
    scope = getattr(interpreter, "_LangPatchScope", None)
    interpreter._patch_lang = lambda function: scope and scope()
    if triton.__version__.startswith("3.1."):
        # It predates NumPy 2, under which it cannot read a loop's bounds and its loads give zeros.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        interpreter._interpreter = SimpleNamespace(load=_load, store=_store)
    builder = interpreter.interpreter_builder
    if hasattr(builder.options, "sanitize_overflow"):
        # Without `debug` it computes these checks and never looks at them.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _memory_at(addresses, dtype):
    """An array over the memory that holds these addresses, and their places in it."""
    first = int(addresses.min())
    size = int(addresses.max()) - first + dtype.itemsize
    memory = np.frombuffer((ctypes.c_char * size).from_address(first), dtype)
    return memory, (addresses - np.uint64(first)) // np.uint64(dtype.itemsize)


def _load(addresses, mask, other, dtype):
    loaded = np.array(np.broadcast_to(other, addresses.shape), dtype)
    mask = mask.astype(bool)
    if mask.any():
        memory, places = _memory_at(addresses[mask], dtype)
        loaded[mask] = memory[places]
    return loaded


def _store(addresses, values, mask):
    mask = mask.astype(bool)
    if mask.any():
        memory, places = _memory_at(addresses[mask], values.dtype)
        memory[places] = values[mask]


class _Launch:
    overloadpacket = torch.ops.aten.empty

    def __init__(self, launch):
        self._launch = launch

    def __call__(self, *args, **kwargs):
        return self._launch(*args, **kwargs)


def tape_launches(monkeypatch):
    """A `Tape` then replays kernels too, with the grid and the numbers that they had when recorded."""
    launch = interpreter.GridExecutor.__call__

    def recorded(executor, *args, **kwargs):
        tape = _get_current_dispatch_mode()
        if isinstance(tape, Tape):
            # As in a capture, the kernel does not run now.
            tape._calls.append((_Launch(launch), ((executor, *args), kwargs), None))
        else:
            with _disable_current_modes():
                launch(executor, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", recorded)
