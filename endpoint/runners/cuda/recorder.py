"""Recording a CUDA graph."""

import warnings
from collections.abc import Callable
from contextlib import suppress

import torch


class Recorder:
    def __init__(self, device: torch.device) -> None:
        # Graphs that share a pool may be replayed in any order, as long as no result is left in it.
        self._stream, self._memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` is also run for real, so running it twice must do no harm."""
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            # Also restores the usual stream after a failed capture, which `torch.cuda.graph` does not.
            with torch.cuda.stream(self._stream):
                run()  # Compiling, tuning and cuBLAS's setup for this stream cannot happen in a capture.
                # Other threads may use CUDA meanwhile.
                with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                    run()
        except BaseException:
            self._release_allocator()
            raise
        finally:
            usual.wait_stream(self._stream)
        return graph.replay

    def _release_allocator(self) -> None:
        """After a refused capture, torch's allocator takes it to go on, and frees no more memory."""
        # The second is its name in torch 2.5. It raises if the capture did end.
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self._stream.device_index, self._memory)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def waits_on_device(run: Callable[[], object]) -> bool:
    """Asked beforehand, because a wait breaks a capture and can leave CUDA's state unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False
