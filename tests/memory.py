"""How much memory the tensors of this process hold."""

import gc

import torch
from torch._subclasses.fake_tensor import is_fake

from endpoint.kernels.cpu.weight import PackedWeight


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    # Earlier tests of torch.compile leave fake tensors, which hold no data.
    real = [each for each in tensors if not is_fake(each) and not each.is_meta]
    # A packed weight only stands for the tensors that the C kernels read.
    real = [each for each in real if not isinstance(each, PackedWeight)]
    # Views share their memory.
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in real}.values())
