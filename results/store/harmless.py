"""What a record may keep of a launch command or a request body. Whatever is not listed here is withheld."""

import re

# Never kept, whatever the value looks like. `--max-tokens` and `--tokenizer` are not among them.
SECRET_NAME = re.compile(
    r"key|token(?!s|iz|[-_]ids?\b|[-_]budget)|secret|pass|pw|auth|cred|cookie|bearer|signature|headers|(\b|_)(pin|pat)(\b|_)",
    re.IGNORECASE,
)
# A number under a name with one of these words is a quantity, and not a PIN or an account.
_QUANTITY_NAME = re.compile(
    r"(\b|_)(size|len|length|num|max|min|count|tokens|token_ids?|port|seed|timeout|interval|batch|budget|gb|mb|ms"
    r"|bytes|mem|memory|top|logit_bias|overhead)(\b|_)",
    re.IGNORECASE,
)
# Flags, variables and JSON fields whose text is a setting. They are matched in lower case, with `-` for `_`.
_TEXT_NAME = re.compile(
    r"(.*[-.])?(model|model-path|model-name|model-type|dtype|quantization|backend|parser|format|policy|method"
    r"|algorithm|mode|level|effort|config|revision|tokenizer|template|device|host|visible-devices|socket-ifname)"
    r"|name|type|rope-type|gpu|gpus|engine|runtime|network|net|ipc|ulimit|publish|volume|workdir|entrypoint|alias"
    r"|partition|gres|time|nodelist|download-dir|extra-llm-api-options|api-key-env|stop|service-tier|verbosity"
    r"|tool-choice|path|pythonpath|ld-library-path|hf-home|hf-hub-cache|nccl-(debug|algo|proto|ib-hca)"
)
# Of those, the ones that might also hold a login or a prompt. They are kept only as a path or an address.
_PLACE_NAME = re.compile(r".*(config|template|host)")
_PLACE = re.compile(r"[^\s:]*(:\d{1,5})?|::1?")
_WORDS = frozenset({"true", "false", "yes", "no", "on", "off", "auto", "none", "all"})
_VARIABLE = r"\$\{?[A-Z_][A-Z0-9_]*\}?"
_TEXT = re.compile(rf"(device=|memlock=|stack=)?([\w\s./:+,~<|>#-]|{_VARIABLE})*+")
_SMALL_NUMBER = re.compile(r"-?(\d{1,3}(\.\d+)?|\.\d+)(e-?\d\d?)?")
_QUANTITY = re.compile(r"-?\d[\d_]*(\.\d+)?(e-?\d+)?[a-z]{0,3}", re.IGNORECASE)

_CONTAINER_FLAGS = ("-p", "-v", "-w")
# Programs and subcommands that are kept wherever they stand, each with its short flags whose values are settings.
PROGRAMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("docker", "podman", "nerdctl"), _CONTAINER_FLAGS),
    **dict.fromkeys(("conda", "mamba", "micromamba"), ("-n", "-p")),
    **dict.fromkeys(("python", "python3"), ("-m",)),
    **dict.fromkeys(("vllm", "vllm-openai"), ("-q",)),
    "llama-server": ("-m", "-hf", "-c", "-b", "-ub", "-a"),
    "srun": ("-p", "-w", "-t"),
    "taskset": ("-c",),
    **dict.fromkeys(("sglang", "trtllm-serve", "vllm-router", "roofcal", "sh", "bash", "zsh", "uv", "uvx"), ()),
    **dict.fromkeys(("env", "exec", "export", "sudo", "nice", "nohup", "setsid", "numactl", "mpirun", "wait"), ()),
    **dict.fromkeys(("cd", "source", ".", "tee", "timeout", "sleep", "apptainer", "singularity"), ()),
}
SUBCOMMANDS = frozenset({"serve", "run", "compose", "up", "activate"})
# The word after one of these is a model, a path or a duration.
TAKES_ARGUMENT = frozenset(
    {"serve", "trtllm-serve", "activate", "cd", "source", ".", "tee", "timeout", "sleep", "python", "python3"}
    | {"sh", "bash", "zsh", ">", ">>", "&>", ">&", "<"}
)


def is_name(text: str) -> bool:
    """Whether this reads as the name of a flag, variable or field, and not as a random string."""
    if re.fullmatch(r"\d{1,6}", text):  # a token id
        return True
    return bool(re.fullmatch(r"-{0,2}[A-Za-z_][\w.-]{0,63}", text)) and len(re.findall(r"\d+", text)) <= 2


def is_variable(text: str) -> bool:
    """Whether this only names an environment variable, as in `$HF_TOKEN`."""
    return bool(re.fullmatch(_VARIABLE, text))


def is_plain(text: str) -> bool:
    """Whether this can be a path, a name or a list of them, with no room for a login or a query."""
    return bool(_TEXT.fullmatch(text))


def is_setting(name: str, value: str) -> bool:
    """Whether the value of a flag, variable or field is known to be harmless."""
    name = name.lower().lstrip("-")
    if _TEXT_NAME.fullmatch(name.replace("_", "-")) and (name == "api-key-env" or not SECRET_NAME.search(name)):
        return is_plain(value) and (not _PLACE_NAME.fullmatch(name) or bool(_PLACE.fullmatch(value)))
    if SECRET_NAME.search(name):
        return False
    quantity = _QUANTITY_NAME.search(name) and _QUANTITY.fullmatch(value)
    return bool(value.lower() in _WORDS or _SMALL_NUMBER.fullmatch(value) or quantity)
