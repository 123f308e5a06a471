"""What a server's count of KV tokens says of its cache."""

from msgspec.structs import replace

from roofcal.calibration.model import memory
from roofcal.calibration.specs.dtypes import unquantised
from roofcal.calibration.specs.facts import Fact, Facts
from roofcal.loadgen.server.info import ServerInfo


def cache_facts(known: Facts, server: ServerInfo | None) -> Facts:
    """The cache's size in tokens cached in every layer, and its precision where only its size can show that.

    `known` has no defaults filled in. The simulated server already counts as we do.
    """
    if server is None or server.simulated or not server.kv_tokens or known.gpu is None:
        return Facts()
    deployment = known.deployment()
    context = server.context_tokens if server.kv_tokens_at_context else None
    tokens = memory.reported_kv_tokens(deployment, server.kv_tokens, context)
    found = Facts()
    if tokens != server.kv_tokens:
        found = Facts.detected(f"the server counts {server.kv_tokens:,}, but not in every layer", kv_tokens=tokens)
    # The precision is a guess only where an unread checkpoint is taken to have an fp8 cache.
    wide, scheme = unquantised(deployment.dtype), deployment.model.quantization
    if "kv_dtype" not in known and deployment.kv_dtype != wide and not (scheme and scheme.dtype == deployment.dtype):
        used = memory.memory(replace(deployment, kv_dtype=wide, kv_tokens=tokens))
        if used.weight_bytes + used.kv_bytes <= used.total_bytes:
            found |= Facts({"kv_dtype": Fact(wide, "assumed")})
        else:
            found |= Facts.detected("its KV cache would not fit in 16 bits", kv_dtype=deployment.kv_dtype)
    return found
