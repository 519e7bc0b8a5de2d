"""What a CUDA device would do, played on a CPU: waiting for the host, and replaying a recording."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_READS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
}
# The host needs their result, or its size, or hands them data of its own.
_UNRECORDABLE = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "lift_fresh"}


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in _READS
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays the operators on the same tensors, without the Python around them."""

    def __init__(self, run):
        super().__init__()
        self._calls = []
        with self:
            run()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self._calls.append((operator, (args, kwargs or {}), result))
        return result

    def waits(self):
        return any(operator.overloadpacket.__name__ in _UNRECORDABLE for operator, _, _ in self._calls)

    def replay(self):
        fresh = {}
        for operator, arguments, result in self._calls:
            args, kwargs = tree_map(lambda each: fresh.get(id(each), each), arguments)
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    fresh[id(old)] = new


class TapeRecorder:
    def __init__(self, device):
        pass

    def record(self, run):
        run()
        return Tape(run).replay
