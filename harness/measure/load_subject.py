"""What a load test ran against: the hardware and model as the user declared them, and as the server reported them."""

from roofcal.calibration.specs.facts import FIELDS, SETTINGS, Facts, flag_of
from roofcal.calibration.specs.models import find_preset
from roofcal.loadgen.server.facts import server_facts
from roofcal.loadgen.server.info import ServerInfo, server_conditions
from roofcal.results.schema.conditions import Conditions, declared, gpu_count
from roofcal.results.schema.findings import Notice

PRICE = "cost.usd_per_gpu_hour"
ONE_GPU_ASSUMED = Notice(
    "one_gpu_assumed", "The TP size is unknown, so the cost counts one GPU per replica. Give --tp, and --replicas."
)


def declared_conditions(facts: Facts, price: float | None) -> Conditions:
    """List the conditions that the flags declare, with the rest as unknown."""
    undeclared = {name: declared(None, flag_of(name)) for name in FIELDS if name not in SETTINGS}
    return undeclared | facts.conditions() | ({PRICE: declared(price)} if price else {})


def served_conditions(facts: Facts, price: float | None, server: ServerInfo) -> tuple[Conditions, list[Notice]]:
    """Merge the flags with what the server reports. The flags win, and each disagreement is a warning."""
    preset = find_preset(server.root or "") or find_preset(server.served_model)
    listed = Facts.detected("the name that the server lists", model=preset.name if preset else server.served_model)
    merged, warnings = facts.against(server_facts(server))
    conditions = declared_conditions(Facts(), price) | server_conditions(server) | (listed | merged).conditions()
    return conditions, warnings + [ONE_GPU_ASSUMED] * bool(price and "tp" not in merged)


def usd_per_hour(conditions: Conditions) -> float | None:
    """Return the hourly cost of all the GPUs, or None without a price."""
    if price := conditions.get(PRICE):
        return float(price.value or 0) * gpu_count(conditions)
    return None
