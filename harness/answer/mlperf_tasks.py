"""What MLPerf's language-model benchmarks are, for the conditions that a log or a leaderboard figure leaves out.

The lengths are estimates, and nothing here was checked against an MLCommons source. So each figure is shown as an
assumption where it is used, and has a flag that corrects it.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    pattern: str  # matches MLPerf's name for it
    preset: str
    prompt_tokens: int | None = None  # means over its data set
    output_tokens: int | None = None
    server_slo: str | None = None


TASKS = (
    Task(r"llama-?2[-_]70b", "llama-2-70b", 220, 290, "ttft.p99=2s,tpot.p99=200ms"),
    Task(r"llama-?3[._]?1[-_]8b", "llama-3.1-8b", 780, 128, "ttft.p99=2s,tpot.p99=100ms"),
    Task(r"llama-?3[._]?1[-_]405b", "llama-3.1-405b", 9400, 680, "ttft.p99=6s,tpot.p99=175ms"),
    Task(r"deepseek[-_]r1", "deepseek-v3", 800, 3900, "ttft.p99=2s,tpot.p99=80ms"),
    Task(r"mixtral[-_]8x7b", "mixtral-8x7b", None, 145, "ttft.p99=2s,tpot.p99=200ms"),
    Task(r"gpt[-_]oss[-_]120b", "gpt-oss-120b"),
)


def task_named_in(*texts: str) -> Task | None:
    return next((task for text in texts for task in TASKS if re.search(task.pattern, text, re.IGNORECASE)), None)
