"""What `roofcal calibrate` is asked to do."""

from msgspec import Struct, structs

from roofcal.harness.measure.load_plan import LoadOptions, Number
from roofcal.results.errors import InputError

# These describe a server or its load, and would be ignored without one.
_SERVER_ONLY = (
    "served_model",
    "api",
    "headers",
    "ca_file",
    "extra_body",
    "replicas",
    "engine",
    "max_batch",
    "kv_tokens",
    "chunked_prefill",
    "kernels",
    "rate",
    "concurrency",
    "requests",
    "duration",
    "warmup",
    "prompt_tokens",
    "output_tokens",
    "shared_prefix",
    "trace",
    "fit_context",
    "workers",
    "launch_timeout",
)


class CalibrateOptions(Struct, kw_only=True, omit_defaults=True):
    """The flags, under the same names."""

    gpu: str | None = None
    model: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    tp: int | None = None
    replicas: int | None = None
    price: Number = None
    device: str | None = None
    cards: int | None = None
    allow_busy: bool = False
    kernels: str | None = None
    url: str | None = None
    launch: str | None = None
    launch_timeout: Number = None
    served_model: str | None = None
    api: str | None = None
    api_key_env: str = "ROOFCAL_API_KEY"
    headers: list[str] = []
    ca_file: str | None = None
    extra_body: str | None = None
    engine: str | None = None
    max_batch: Number = None
    kv_tokens: Number = None
    chunked_prefill: bool | None = None
    rate: Number = None
    concurrency: Number = None
    requests: Number = None
    duration: Number = None
    warmup: Number = None
    prompt_tokens: str | None = None
    output_tokens: str | None = None
    shared_prefix: Number = None
    trace: str | None = None
    time_scale: float = 1.0
    fit_context: bool = False
    workers: int | None = None
    seed: int = 0
    quick: bool = False
    threshold: Number = None

    @property
    def has_server(self) -> bool:
        return self.url is not None or self.launch is not None

    def for_load(self, url: str) -> LoadOptions:
        shared = {name: value for name, value in structs.asdict(self).items() if name in LoadOptions.__struct_fields__}
        return structs.replace(LoadOptions(url=url), **shared | {"url": url})

    def refuse_unused(self) -> None:
        """A flag that would have no effect is refused, so that no one believes that it had."""
        given = [name for name in _SERVER_ONLY if getattr(self, name) != getattr(CalibrateOptions(), name)]
        if given and not self.has_server:
            flag = "--header" if given[0] == "headers" else "--" + given[0].replace("_", "-")
            raise InputError(f"{flag} is for calibrating a server. Add --url or --launch, or leave it out.")
        if self.kernels and self.device:
            raise InputError("--kernels reuses a measurement, and --device asks for a new one. Leave one of them out.")
