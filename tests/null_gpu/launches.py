"""Print the kernels that one more layer adds to each pass of the 8B shape. usage: launches.py DTYPE BACKEND"""

import ctypes
import json
import sys
from collections import Counter

import torch
from msgspec.structs import replace

from roofcal.calibration.device.cases import pass_case
from roofcal.calibration.specs.models import PRESETS
from roofcal.kernels.decoder import Decoder
from roofcal.kernels.fused_ops import FusedOps
from roofcal.kernels.work import pass_work

dtype, backend = sys.argv[1:]
activations, device = "fp16" if dtype == "fp16" else "bf16", torch.device("cuda")
log = ctypes.CDLL(None).null_log
log.restype = ctypes.c_char_p


def launched(layers, phase, batch):
    shape = replace(PRESETS["llama-3.1-8b"], layers=layers)
    decoder = Decoder(shape, dtype, activations, FusedOps(device), device)
    (call,) = pass_work(
        replace(pass_case(phase, shape, batch, 2048, dtype, activations), backend=backend), decoder
    ).calls
    call()
    log()
    call()
    return Counter(log().decode().splitlines())


passes = [("decode", 1), ("decode", 32), ("prefill", 1)]
print(json.dumps({f"{p} {b}": list((launched(2, p, b) - launched(1, p, b)).elements()) for p, b in passes}))
