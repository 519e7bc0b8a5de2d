"""What the kernels' tile sizes follow from."""

from typing import NamedTuple

import torch
import triton


class Card(NamedTuple):
    processors: int
    # The most that one program may have.
    shared_bytes: int
    # Whether Triton's products use them at the model's precision.
    tensor_cores: bool

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Card":
        if device.type != "cuda":
            # Triton's interpreter runs programs one by one.
            return cls(processors=2, shared_bytes=99 * 1024, tensor_cores=True)
        facts = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
        # Triton stopped using the T4's in version 3.3.
        is_known = triton.__version__.startswith(("3.1.", "3.2."))
        is_known |= torch.cuda.get_device_capability(device) >= (8, 0)
        return cls(facts["multiprocessor_count"], facts["max_shared_mem"], is_known and dtype.itemsize == 2)
