"""Print the kernels that one more layer adds to each pass of a model. usage: launches.py MODEL DTYPE ATTENTION"""

import ctypes
import json
import sys
from collections import Counter

import torch
from msgspec.structs import replace

from roofcal.calibration.device.cases import pass_case
from roofcal.calibration.device.setup import DeviceInfo, DeviceSetup
from roofcal.calibration.specs.models import PRESETS
from roofcal.kernels.fused_ops import FusedOps
from roofcal.kernels.workspace import Workspace

model, dtype, attention = sys.argv[1:]
activations, device = "fp16" if dtype == "fp16" else "bf16", torch.device("cuda")
log = ctypes.CDLL(None).null_log
log.restype = ctypes.c_char_p


def launched(layers, phase, batch):
    shape = replace(PRESETS[model], layers=layers)
    gpu = DeviceInfo(kind="cuda", name="", memory_bytes=0, free_bytes=0, cache_bytes=0)
    setup = DeviceSetup(device=gpu, model=shape, dtype=dtype, kv_dtype=activations, layers_run=layers, rotation_bytes=1)
    backend = "flash" if (attention, phase) == ("paged", "prefill") else attention
    grouped = ("expert_gate_up", "triton"), ("expert_down", "triton")
    case = replace(pass_case(phase, shape, batch, 2048, dtype, activations), backend=backend, kernels=grouped)
    (call,) = Workspace(setup, device, FusedOps(device)).build(case).calls
    call()
    log()
    call()
    return Counter(log().decode().splitlines())


passes = [("decode", 1), ("decode", 32), ("prefill", 1)]
print(json.dumps({f"{p} {b}": list((launched(2, p, b) - launched(1, p, b)).elements()) for p, b in passes}))
