"""The process that holds the device. It reads a DeviceSetup and then Orders, a JSON line each, and answers those."""

import os
import sys

import msgspec

from roofcal.calibration.device.setup import DeviceSetup
from roofcal.kernels.protocol import Order


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print to standard output too
    from roofcal.kernels.case_runner import CaseRunner

    runner = CaseRunner(msgspec.json.decode(sys.stdin.buffer.readline(), type=DeviceSetup))
    for line in sys.stdin.buffer:
        reply = runner.run(msgspec.json.decode(line, type=Order))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()
        if reply.fault:
            break
    os._exit(0)  # tearing down a broken CUDA context can hang


if __name__ == "__main__":
    main()
