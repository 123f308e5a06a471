"""The CPU and memory of a day of `roofcal watch`, on a controlled clock.

usage: python -m benchmarks.watch_cost [HOURS]

A second process simulates the server and answers each scrape over HTTP with its next page, padded to the 700 lines and
about 65 KB of a real vLLM's. The watch runs here with its defaults and an SLO, and sleeps for no time.
To end sooner, it makes only one refit in 24. Each that is left out is charged as much as the slowest.
"""

import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

INTERVAL_S = 2
LABELS = 'engine="0",model_name="llama-3.1-8b"'
PADDING = "".join(
    f'vllm:other_{n // 20}_latency_seconds_bucket{{{LABELS},le="{n % 20}.0"}} 12345.0\n' for n in range(680)
)


def serve(listener, duration_s):
    from tests.harness.watched import VARIED, arrivals, pages

    scrapes = pages(arrivals(VARIED * (int(duration_s / 3600) + 1), 600), until_s=duration_s + 60, every_s=INTERVAL_S)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            found = self.path == "/metrics"
            body = (next(scrapes)[1] + PADDING).encode() if found else b""
            self.send_response_only(200 if found else 404)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


def main(hours):
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve, args=(listener, hours * 3600), daemon=True).start()
    from roofcal.harness.flags.watch import WatchOptions
    from roofcal.harness.measure import watch
    from roofcal.harness.measure.watch_sources import open_source

    now_s, slept_at_s, refits_s = 0.0, 0.0, []
    refits = 10 + hours * 3600 / watch._LONGEST_REFIT_S  # the first are more frequent
    watch._FIRST_REFIT_S = watch._LONGEST_REFIT_S = 24 * watch._LONGEST_REFIT_S

    def sleep(seconds):
        nonlocal now_s, slept_at_s
        now_s, slept_at_s = now_s + seconds, time.process_time()

    def on_refit(record):
        refits_s.append(time.process_time() - slept_at_s)

    with tempfile.TemporaryDirectory() as archive:
        declared = {"gpu": "h100", "model": "llama-3.1-8b", "dtype": "bf16", "max_batch": 128, "slo": "ttft.p99=2s"}
        url = f"127.0.0.1:{listener.getsockname()[1]}"
        options = WatchOptions.parse(url=url, duration=hours * 3600, interval=INTERVAL_S, archive=archive, **declared)
        source = open_source(options)
        source.clock, source.sleep = lambda: now_s, sleep
        record = watch.run_watch(options, on_refit=on_refit, source=source)
    cpu_s, peak_mb = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{cpu_s:.0f} s of CPU, with {len(refits_s)} refits of up to {max(refits_s):.1f} s")
    cpu_s += (refits - len(refits_s)) * max(refits_s)
    print(f"{hours:g} h: {cpu_s:.0f} s of CPU, or {cpu_s / hours / 3600:.2%} of a core. Peak memory {peak_mb:.0f} MB.")
    print({name: round(record.watch.measured[name].value, 3) for name in ("bandwidth_efficiency", "mfu")})
    print([warning.code for warning in record.warnings])


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 24)
