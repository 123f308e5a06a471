"""What calibrating a server leaves in a record."""

from typing import Literal

from msgspec import Struct

from roofcal.results.schema.findings import Estimate

# Goes up when a change would give other figures for the same server.
SERVER_METHOD = 1
# Method 1 fitted these engines with vLLM's scheduling. Their probes and runs are still read the same way.
SERVER_METHOD_OF = {"sglang": 2, "trtllm": 2}

ProbeKind = Literal["decode", "prefill", "mixed"]


class Probe(Struct, frozen=True, kw_only=True):
    """One timing of the server in a known state. Batches are summed over replicas.

    decode: a step of `batch` sequences at a mean `context`. prefill: the time to the first token of one prompt
    of `prompt_tokens` on an idle server. mixed: the step in which such a prompt joins a decoding batch.
    """

    kind: ProbeKind
    name: str  # the stem of its samples' file
    asked_batch: int
    batch: int  # that really formed
    context: float
    prompt_tokens: int
    time_s: Estimate
    samples: int
    first_token_s: float | None = None  # mixed: the prompts' mean time to their first token
    replicas_seen: int | None = None  # mixed: how many the batch was spread over, by the streams that prompts stalled
    first_token_lag_s: float | None = None  # mixed: from the end of the batch's stall to the prompt's first token
    # The model's time for it, and its work on one replica.
    fitted_s: float | None = None
    traffic_bytes: float | None = None
    flops: float | None = None
    repeat: bool = False  # taken at the end to show drift, and kept out of the fit


class ServerReport(Struct, kw_only=True):
    """The server section of a record. The record's runs are the validation runs, in the order of `cases`."""

    peak_bytes_per_s: float  # of one replica: what the factors are shares of
    peak_flops_per_s: float
    probes: list[Probe] = []
    cases: list[str] = []  # as in the record's gaps
    capacity_req_s: float | None = None  # predicted, for the validation's lengths
    capacity_tok_s: float | None = None
    typical_share: float | None = None  # capacity over that of a typical engine with the same GPUs and settings
    drift: float | None = None  # change in the repeated probe's time
