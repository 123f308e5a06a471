"""Tell a server that has died from one that was only overloaded."""

import time

from roofcal.loadgen.endpoint import Endpoint
from roofcal.loadgen.run.runner import run_schedule
from roofcal.loadgen.server.info import ServerInfo
from roofcal.loadgen.workload.schedules import closed_loop
from roofcal.results.schema.requests import Outcome

TRIES, PAUSE_S = 4, 1.0
WAIT_S = 30.0  # an overloaded server may first work off its backlog


def is_alive(endpoint: Endpoint, server: ServerInfo) -> bool:
    """Say whether the server still answers one small request. A refusal such as 429 is an answer; a 5xx is not."""
    wait_s = min(endpoint.timeout_s, max(WAIT_S, 100 * server.idle_ttft_s))
    for attempt in range(TRIES):
        time.sleep(attempt * PAUSE_S)
        (row,) = run_schedule(endpoint, server, closed_loop(1, 8, 1, requests=1), deadline_s=wait_s).requests
        if row["error"] in (Outcome.OK, Outcome.NO_TOKENS) or 400 <= row["status"] < 500:
            return True
        if row["error"] in (Outcome.CUT_SHORT, Outcome.TIMEOUT):
            break
    return False
