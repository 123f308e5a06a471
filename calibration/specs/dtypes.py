"""Precisions: what each one stores, and which arithmetic it runs on."""

from roofcal.calibration.specs.deployment import Gpu, ModelShape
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
    **dict.fromkeys(("modelopt_fp8", "fp8_block_scales", "fp8_per_channel_per_token", "fp8_ds_mla"), "fp8"),
    **dict.fromkeys(("fbgemm_fp8", "w8a8_fp8", "fp8_inc"), "fp8"),
    **dict.fromkeys(("awq", "gptq", "w4a16", "awq_marlin", "gptq_marlin", "w4a16_awq", "w4a16_gptq"), "int4"),
    **dict.fromkeys(("fp4", "modelopt_fp4"), "nvfp4"),
}


def parse_dtype(text: str, flag: str = "--dtype", known: tuple[str, ...] = DTYPES) -> str:
    key = text.strip().lower().removeprefix("torch.").replace("-", "_")
    dtype = _ALIASES.get(key, key)
    if dtype not in known:
        raise InputError(f"{flag} {text[:40]!r} is not a supported precision. {did_you_mean(key, known)}")
    return dtype


def parse_kv_dtype(text: str, flag: str = "--kv-dtype") -> str:
    return parse_dtype(text, flag, KV_DTYPES)


def bytes_per_weight(dtype: str) -> float:
    """Bytes that a weight takes in this precision, its share of the scales included."""
    return _BITS[dtype] / 8


def unquantised(dtype: str) -> str:
    """The precision of activations, and of the weights that quantisation leaves alone."""
    return dtype if _BITS[dtype] >= 16 else "bf16"


def default_kv_dtype(dtype: str, engine: str | None = None, shape: ModelShape | None = None) -> str:
    """The precision of the KV cache when none is set: on every engine, the checkpoint's.

    A model that is asked for in another precision than its own stands for a checkpoint that has not been read.
    """
    if shape and shape.quantization and shape.quantization.dtype == dtype:
        return shape.quantization.kv_dtype or unquantised(dtype)
    return "fp8" if engine_of(engine).modelopt_checkpoints and dtype in ("fp8", "nvfp4") else unquantised(dtype)


def arithmetic(gpu: Gpu, dtype: str) -> str:
    """The precision that the GPU multiplies these weights in. It widens any that it cannot multiply as stored."""
    peaks = gpu.flops_per_s
    # MXFP4 weights meet 8-bit activations on GPUs that have 4-bit units.
    native = {"nvfp4": "fp4", "mxfp4": "fp8" if "fp4" in peaks else "bf16"}.get(dtype, dtype)
    return next(name for name in (native, "bf16", "fp16", "fp32", *peaks) if name in peaks)


def peak_flops_per_s(gpu: Gpu, dtype: str) -> float:
    """The dense peak of the arithmetic, not of the storage: weight-only int8 and int4 run at the 16-bit peak."""
    return gpu.flops_per_s[arithmetic(gpu, dtype)]


def supports(gpu: Gpu, dtype: str) -> bool:
    """Whether the GPU has a peak for this precision. Weight-only formats run anywhere."""
    return dtype in ("int8", "int4", "mxfp4") or {"nvfp4": "fp4"}.get(dtype, dtype) in gpu.flops_per_s
