"""The structures of kernels.c. ctypes keeps a pointer's target alive, but not a bare address's."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p


class WeightsStruct(Structure):
    """The `matrix` of matmul.h."""

    _fields_ = (
        *((name, c_int64) for name in ("format", "inputs", "outputs")),
        *((name, c_void_p) for name in ("words", "scales", "bias", "codes")),
    )


class LoraStruct(Structure):
    _fields_ = (("down", c_void_p), ("up", c_void_p))


class SpanStruct(Structure):
    _fields_ = (("loras", c_void_p), ("start", c_int64), ("stop", c_int64))


class AdaptersStruct(Structure):
    _fields_ = (
        ("spans", POINTER(SpanStruct)),
        *((name, c_int64) for name in ("count", "most_rank")),
        ("low_rank", c_void_p),
    )


class AttentionStruct(Structure):
    """The `attention` of attention.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values", "sinks")),
        *((name, c_int64) for name in ("heads", "key_heads", "size", "window")),
        *((name, c_double) for name in ("scale", "cap")),
    )


class NormStruct(Structure):
    _fields_ = (("weights", c_void_p), ("epsilon", c_double))


class BlockStruct(Structure):
    _fields_ = (
        ("projections", c_void_p * 7),
        *((name, NormStruct) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        ("attention", AttentionStruct),
        ("rotates", c_int64),
        ("residual_scale", c_double),
    )


class PassStruct(Structure):
    _fields_ = (
        ("blocks", POINTER(BlockStruct)),
        *((name, c_void_p) for name in ("tokens", "hidden", "cos", "sin")),
        *((name, c_int64) for name in ("block_count", "count", "rotary_size")),
        ("adapters", AdaptersStruct),
        *((name, c_void_p) for name in ("ending", "wanted")),
    )
