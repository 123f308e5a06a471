"""The process that holds the device. It reads a Setup and then Orders, one JSON line each, and answers each Order."""

import os
import sys

import msgspec

from roofcal.calibration.device.setup import Setup
from roofcal.kernels.protocol import Order


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print to standard output too
    from roofcal.kernels.case_runner import CaseRunner

    bench = CaseRunner(msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    for line in sys.stdin.buffer:
        reply = bench.run(msgspec.json.decode(line, type=Order))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()
        if reply.fault:
            break
    os._exit(0)  # tearing down a broken CUDA context can hang


if __name__ == "__main__":
    main()
