"""Precisions: what each one stores, and which arithmetic it runs on."""

from roofcal.calibration.specs.deployment import Gpu
from roofcal.calibration.specs.engines import engine_of
from roofcal.results.errors import InputError, did_you_mean

# The 4-bit formats carry scales: AWQ and GPTQ 16 bits and a 4-bit zero point for 128 weights, NVFP4 8 bits for 16,
# and MXFP4 8 bits for 32.
_BITS = {
    "fp32": 32,
    "bf16": 16,
    "fp16": 16,
    "fp8": 8,
    "int8": 8,
    "int4": 4 + 20 / 128,
    "nvfp4": 4 + 8 / 16,
    "mxfp4": 4 + 8 / 32,
}
DTYPES = tuple(_BITS)
KV_DTYPES = ("fp32", "bf16", "fp16", "fp8", "int8", "nvfp4")

_ALIASES = {
    **dict.fromkeys(("float32", "f32", "float"), "fp32"),
    "bfloat16": "bf16",
    **dict.fromkeys(("float16", "f16", "half"), "fp16"),
    **dict.fromkeys(("float8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "e4m3", "fp8_block"), "fp8"),
    "w8a16": "int8",
    **dict.fromkeys(("awq", "gptq", "w4a16"), "int4"),
    "fp4": "nvfp4",
}


def parse_dtype(text: str, flag: str = "--dtype", known: tuple[str, ...] = DTYPES) -> str:
    key = text.strip().lower().removeprefix("torch.").replace("-", "_")
    dtype = _ALIASES.get(key, key)
    if dtype not in known:
        raise InputError(f"{flag} {text[:40]!r} is not a precision that it takes. {did_you_mean(key, known)}")
    return dtype


def parse_kv_dtype(text: str, flag: str = "--kv-dtype") -> str:
    return parse_dtype(text, flag, KV_DTYPES)


def bytes_per_weight(dtype: str) -> float:
    """With the format's scales."""
    return _BITS[dtype] / 8


def unquantised(dtype: str) -> str:
    """The precision of activations, and of the weights that quantisation leaves alone."""
    return dtype if _BITS[dtype] >= 16 else "bf16"


def default_kv_dtype(dtype: str, engine: str | None = None) -> str:
    """TensorRT-LLM's fp8 and nvfp4 checkpoints quantise the cache too. Other engines do so only when told."""
    return "fp8" if engine_of(engine).memory.quantised_kv and dtype in ("fp8", "nvfp4") else unquantised(dtype)


def arithmetic(gpu: Gpu, dtype: str) -> str:
    """What multiplies weights of this precision. Those that the card cannot multiply are widened as they are read."""
    peaks = gpu.flops_per_s
    # MXFP4 weights meet 8-bit activations on cards that have 4-bit units.
    native = {"nvfp4": "fp4", "mxfp4": "fp8" if "fp4" in peaks else "bf16"}.get(dtype, dtype)
    return next(name for name in (native, "bf16", "fp16", "fp32", *peaks) if name in peaks)


def peak_flops_per_s(gpu: Gpu, dtype: str) -> float:
    """The dense peak of the arithmetic, not of the storage: weight-only int8 and int4 run at the 16-bit peak."""
    return gpu.flops_per_s[arithmetic(gpu, dtype)]


def supports(gpu: Gpu, dtype: str) -> bool:
    """Whether the card has a peak for this precision. Weight-only formats run anywhere."""
    return dtype in ("int8", "int4", "mxfp4") or {"nvfp4": "fp4"}.get(dtype, dtype) in gpu.flops_per_s
