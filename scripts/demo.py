"""Calibrate a simulated server whose factors are known, so that the whole loop can be seen without a GPU."""

import subprocess
import sys

import roofcal

BANDWIDTH_EFFICIENCY, MFU = 0.7, 0.5


def main() -> int:
    # Not through --launch, which would take a GPU of this machine for the server's, and measure it.
    with roofcal.serve(port=0, bandwidth_efficiency=BANDWIDTH_EFFICIENCY, mfu=MFU) as url:
        print(f"Simulating a server (bandwidth efficiency {BANDWIDTH_EFFICIENCY}, MFU {MFU}) at {url}", file=sys.stderr)
        command = [sys.executable, "-m", "roofcal.harness", "calibrate", "--quick", "--url", url, *sys.argv[1:]]
        calibration = subprocess.Popen(command)
        try:
            return calibration.wait()
        except KeyboardInterrupt:  # it got the same Ctrl-C, and is writing its record
            return calibration.wait()


if __name__ == "__main__":
    sys.exit(main())
