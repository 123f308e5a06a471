"""`roofcal results import`: another tool's result as a record, with the conditions that its file leaves out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from roofcal.calibration.model import ceiling
from roofcal.calibration.specs.deployment import Gpu
from roofcal.calibration.specs.facts import Facts, flag_of
from roofcal.calibration.specs.models import find_preset, shape_conditions, shape_from_conditions
from roofcal.harness.archive.own_records import holds_records, import_records
from roofcal.harness.flags.archive import ImportOptions
from roofcal.harness.measure.load_subject import ONE_GPU_ASSUMED, PRICE, usd_per_hour
from roofcal.harness.resolve import declared_facts, resolve_gpu
from roofcal.harness.terminal import Progress, silent
from roofcal.results.errors import InputError
from roofcal.results.importers.checks import check_import
from roofcal.results.importers.load_generators import ReportedRun, ToolResult, read_results
from roofcal.results.labels import counts_label
from roofcal.results.metrics.cost import usd_per_mtok
from roofcal.results.metrics.validity import TAIL_SHARE
from roofcal.results.schema.conditions import IDENTITY, Conditions, declared, detected, gpu_count, layout_sizes, unknown
from roofcal.results.schema.findings import Notice, is_valid
from roofcal.results.schema.runs import RequestCounts, Run
from roofcal.results.store.archive import Stored, new_record
from roofcal.results.store.manifest import file_checksum
from roofcal.results.store.redact import redact_text
from roofcal.results.text import figure

IMPORT_METHOD = 1
_AS_REPORTED = ("req_s", "goodput_req_s", "output_tok_s", "ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "send_lag_ms")


class Imported(Struct, kw_only=True):
    """`output_tok_s` is the highest of the record's runs."""

    id: str
    path: str
    output_tok_s: float | None
    valid: bool


class ResultsImportOutput(Struct):
    records: list[Imported]


def import_output(stored: Sequence[Stored]) -> ResultsImportOutput:
    def imported(one: Stored) -> Imported:
        best = max((run.output_tok_s for run in one.record.runs if run.output_tok_s is not None), default=None)
        return Imported(id=one.record.id, path=str(one.folder), output_tok_s=best, valid=one.record.valid)

    return ResultsImportOutput(list(map(imported, stored)))


def import_files(options: ImportOptions, command: Sequence[str] = (), tell: Progress = silent) -> list[Stored]:
    """Import records or result files. All are read before any is stored, so a bad one leaves the archive as it was."""
    own = [path for path in options.files if holds_records(path)]
    if not own:
        return _import_results(options, command)
    if len(own) < len(options.files):
        raise InputError(f"{own[0]} holds roofcal's records. Import those and another tool's files separately.")
    if flag := options.first_given(name for name in options.flags if name not in ("files", "archive")):
        raise InputError(f"a roofcal record is imported as it was written, so {flag} cannot apply. Leave it out.")
    imported = import_records(own, options.archive)
    for stored, is_new in imported:
        if not is_new:
            tell(f"{stored.record.id} is already in the archive.")
    return [stored for stored, _ in imported]


def _import_results(options: ImportOptions, command: Sequence[str]) -> list[Stored]:
    # The model need not be a known one. The GPU's peaks are what a result is checked against.
    gpu = None if options.gpu is None else resolve_gpu(options.gpu)
    lengths = {"prompt_tokens": options.prompt_tokens, "output_tokens": options.output_tokens}
    stated = declared_facts(options, Facts.declared(gpu=gpu), names_suffice=True).conditions()
    stated |= {key: declared(value) for key, value in (lengths | {PRICE: options.price}).items() if value}
    prepared = []
    for path in options.files:
        for result in read_results(path):
            for reported in result.runs:
                _declare_load(reported, options)
            conditions = _conditions(result, path, stated)
            prepared.append((conditions, [_run(reported, conditions, gpu) for reported in result.runs]))
    stored = []
    for conditions, runs in prepared:
        with new_record(
            options.archive, "import", command=command, options=options.stored(), conditions=conditions
        ) as writer:
            writer.record.methods["import"] = IMPORT_METHOD
            writer.record.runs = runs
            writer.record.warnings = list(_unknown_conditions(conditions))
            if options.price and options.tp is None:
                writer.record.warnings.append(ONE_GPU_ASSUMED)
        stored.append(Stored(writer.record, writer.folder))
    return stored


def _declare_load(reported: ReportedRun, options: ImportOptions) -> None:
    """Apply --rate or --concurrency to a run whose file states no load."""
    if options.rate and options.concurrency:
        raise InputError("--rate and --concurrency name two different loads. Give one.")
    rate, concurrency = options.rate, options.concurrency
    if reported.load is None and (rate or concurrency):
        reported.load = "open" if rate else "closed"
        reported.rate, reported.concurrency = rate or None, concurrency or None
    elif (rate and rate != reported.rate) or (concurrency and concurrency != reported.concurrency):
        flag = "--rate" if rate else "--concurrency"
        reported.warnings.append(Notice("flag_ignored", f"The file states another load, so {flag} was not used."))


def _conditions(result: ToolResult, path: Path, stated: Conditions) -> Conditions:
    in_file = {"source.tool": result.tool, "source.file": path.name, **result.stated}
    in_file["source.sha256"] = file_checksum(path) if path.is_file() else None
    in_file["load"] = ",".join(dict.fromkeys(run.load for run in result.runs if run.load))
    in_file["workload.arrivals"] = ",".join(dict.fromkeys(run.arrivals for run in result.runs if run.arrivals))
    for key in ("prompt_tokens", "output_tokens"):
        total, count = (sum(getattr(run, name) or 0 for run in result.runs) for name in (key, "ok"))
        in_file[key] = round(total / count) if total and count else None
    found = {
        key: detected(redact_text(value) if isinstance(value, str) else value, "in the file")
        for key, value in in_file.items()
        if value not in (None, "")
    }
    if "model" in found:
        found["server.served_model"] = found["model"]
        if "model" not in stated and (shape := find_preset(str(found["model"].value))):
            found |= {"model": detected(shape.name, "in the file")} | shape_conditions(shape, "detected")
    flags = {key: f"; give {flag_of(key)}" for key in ImportOptions.flags}
    return {key: unknown(f"not in the file{flags.get(key, '')}") for key in IDENTITY} | found | stated


def _run(reported: ReportedRun, conditions: Conditions, gpu: Gpu | None) -> Run:
    ok, failed = round(reported.ok or 0), round(reported.failed or 0)

    def total(key: str) -> int:
        length = conditions[key].value
        return round(getattr(reported, key) or (ok * length if isinstance(length, int) else 0))

    cost = usd_per_hour(conditions)
    run = Run(
        rate=reported.rate or None,
        concurrency=round(reported.concurrency or 0) or None,
        valid=True,
        warnings=list(reported.warnings),
        requests=RequestCounts(ok + failed, ok, failed, failures_known=reported.failed is not None),
        prompt_tokens=total("prompt_tokens"),
        output_tokens=total("output_tokens"),
        usd_per_mtok=usd_per_mtok(cost, reported.output_tok_s) if cost and reported.output_tok_s else None,
        **{name: getattr(reported, name) for name in _AS_REPORTED},
    )
    run.warnings += _failures_and_ceiling(run, conditions, gpu)
    check_import(run)
    run.valid = is_valid(run.warnings)
    return run


def _failures_and_ceiling(run: Run, conditions: Conditions, gpu: Gpu | None) -> Iterator[Notice]:
    counts = run.requests
    if counts.failed or not counts.ok:
        is_fatal = not counts.ok or counts.failed > TAIL_SHARE * counts.scheduled
        yield Notice("failed_requests", f"The file has {counts_label(counts)}.", is_fatal)
    shape = shape_from_conditions(conditions)
    if gpu is None or shape is None or conditions["tp"].value is None or not run.output_tok_s:
        return
    # Prompts may have been cached and tokens drafted, so only the decode compute ceiling is certain to hold.
    dtype = conditions["dtype"].value
    sizes = layout_sizes(conditions)
    setting = ceiling.Setting(
        gpu=gpu,
        model=shape,
        tp=sizes.get("tp", 1),
        pp=sizes.get("pp", 1),
        replicas=sizes.get("replicas", 1) * sizes.get("decode_workers", 1),
        dtype=str(dtype) if dtype else None,
    )
    most = ceiling.ceiling(setting, prefill=False).compute_tok_s
    if run.output_tok_s > most:
        limit = f"can give at most {figure(most)}" if most else "cannot hold the model"
        yield Notice(
            "above_ceiling",
            f"The file reports {figure(run.output_tok_s)} tok/s, but {gpu_count(conditions)} x {gpu.id} {limit}. "
            "Check --gpu, --tp, --pp, --replicas, --model and --dtype.",
            True,
        )


def _unknown_conditions(conditions: Conditions) -> Iterator[Notice]:
    needed = {key: flag_of(key) for key in ("gpu", "tp", "model", "dtype", "prompt_tokens")}
    flags = [flag for key, flag in (needed | {"load": "--rate or --concurrency"}).items() if not conditions[key].value]
    if flags:
        message = f"The file leaves conditions out, which `fit` and `compare` need. Import it with {', '.join(flags)}."
        yield Notice("unknown_conditions", message)
