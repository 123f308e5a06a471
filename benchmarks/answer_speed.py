"""How long `predict`, `check` and `plan` take from the shell, beside their limits and beside `roofcal --help`.

python benchmarks/answer_speed.py
"""

import statistics
import subprocess
import sys
import time

RUNS = 3
CLAIM = "--gpu h100 --model llama-3.1-70b --dtype fp8 --concurrency 32 --prompt-tokens 1k --output-tokens 250"
TAILS = "--prompt-tokens p50=1k,p99=16k --output-tokens exponential:300 --slo ttft=500ms,itl=50ms"
DAY = "20,15,10,10,15,30,55,80,95,100,85,45"
CASES = {
    "predict": (1, "predict --gpu h100 --model llama-3.1-8b --price 2.5"),
    "check": (1, f"check --tok-s 800 {CLAIM}"),
    "plan": (30, "plan --model llama-3.1-70b --rate 20 --prompt-tokens 2k --slo ttft=1s --user-tok-s 30"),
    "plan, using its whole budget": (30, f"plan --model llama-3.1-8b --rate 5000 {TAILS}"),
    "plan, a large mixture's day": (30, f"plan --model kimi-k2.5 --rate 200 {TAILS} --daily-profile {DAY}"),
}


def median_s(line: str) -> float:
    times_s = []
    for _ in range(RUNS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "roofcal.harness", *line.split()], check=True, capture_output=True)
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


def main() -> int:
    help_s, late = median_s("--help"), 0
    print(f"{'':30}{'seconds':>8}{'of limit':>10}{'x --help':>10}")
    for name, (limit_s, line) in CASES.items():
        seconds = median_s(line)
        late += seconds > limit_s
        print(f"{name:30}{seconds:8.2f}{seconds / limit_s:10.0%}{seconds / help_s:10.1f}", flush=True)
    return 1 if late else 0


if __name__ == "__main__":
    sys.exit(main())
