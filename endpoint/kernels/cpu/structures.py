"""The structures of kernels.c. ctypes keeps a pointer's target alive, but not a bare address's."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p


class WeightsStruct(Structure):
    """The `matrix` of matmul.h."""

    _fields_ = (
        *((name, c_int64) for name in ("format", "inputs", "outputs")),
        *((name, c_void_p) for name in ("words", "scales", "bias", "codes")),
    )


class LoraStruct(Structure):
    _fields_ = (("down", c_void_p), ("up", c_void_p), ("layout", c_int64))


class ProjectionStruct(Structure):
    _fields_ = (("base", c_void_p), ("loras", POINTER(LoraStruct)), ("lora_count", c_int64))


class NormStruct(Structure):
    _fields_ = (("weights", c_void_p), ("epsilon", c_double))


class BlockStruct(Structure):
    _fields_ = (
        *((name, ProjectionStruct) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, NormStruct) for name in ("attention_norm", "feed_norm", "query_norm", "key_norm")),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("window", c_int64),
        ("scale", c_double),
    )


class ModelStruct(Structure):
    _fields_ = (
        ("blocks", POINTER(BlockStruct)),
        *((name, c_int64) for name in ("block_count", "width", "heads", "key_heads", "head_size")),
        *((name, c_int64) for name in ("feed_width", "most_rank")),
    )


class PassStruct(Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("count", c_int64),
        *((name, c_void_p) for name in ("hidden", "cos", "sin")),
        ("masks", POINTER(c_void_p)),
        ("mask_rows", c_int64),
    )
