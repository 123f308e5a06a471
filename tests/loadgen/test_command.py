"""Command lines as people write them. The right readings follow from each program's own documentation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.loadgen.server.command import command_facts, split_command

VLLM = {"engine": "vllm", "model": "m", "port": "8000"}
SGLANG = {"engine": "sglang", "model": "m", "port": "30000"}
TRTLLM = {"engine": "trtllm", "model": "m", "port": "8000"}
IMAGE = "vllm/vllm-openai:v1"


def read(command, *folder):
    return command_facts(split_command(command), *folder)


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        ("vllm serve m -tp 2 --port=81", VLLM | {"tp": "2", "port": "81"}),
        ("A=1 /env/bin/trtllm-serve m --tp_size 4", TRTLLM | {"tp": "4"}),
        ("trtllm-serve serve m", TRTLLM),
        ("python -m sglang.launch_server --model-path m", SGLANG),
        ("vllm serve m --max-num-seqs 8 --max_num_seqs 4", VLLM | {"max_batch": "4"}),
        ("vllm serve \\\n m \\\n--no-enable-chunked-prefill", VLLM | {"chunked_prefill": "no"}),
        ("./tunnel --model llama-3.1-8b --port 9", {"port": "9"}),
        ("", {}),
        ("conda run -n vllm vllm serve m", VLLM),
        ("cd /opt/vllm&&timeout 9 vllm serve m --port 81 2>&1|tee log", VLLM | {"port": "81"}),
        ("bash -lc 'source env.sh; vllm serve m --host 10.0.0.5'", VLLM | {"host": "10.0.0.5"}),
        ("vllm serve --max-num-batched-tokens 16k m", VLLM | {"max_step_tokens": "16000"}),
        ("vllm serve m --max-num-batched-tokens=16K", VLLM | {"max_step_tokens": "16384"}),
        ("vllm serve --served-model-name a b --trust-remote-code m", VLLM),
        ("vllm serve m --tensor-parallel 2 --quant fp8", VLLM | {"tp": "2", "quantization": "fp8"}),
        ("vllm serve m --data-parallel-size-local 2 --max-num 3", VLLM),
        (f"docker run -p 9000:8000 {IMAGE} --model m -dp 2", VLLM | {"replicas": "2", "port": "9000"}),
        (f"docker run --name vllm -v /srv/vllm:/x -p 9000:8000 {IMAGE} m", VLLM | {"port": "9000"}),
        (f"docker run --publish=9000:81/tcp -p 1:2 {IMAGE} m --port 81", VLLM | {"port": "9000"}),
        (f"podman run -p127.0.0.2:9000:8000 {IMAGE} m", VLLM | {"host": "127.0.0.2", "port": "9000"}),
        (f"sudo docker run --net=host {IMAGE} m --host 0.0.0.0", VLLM),
        ("docker run -p 81:30000 lmsysorg/sglang python3 -m sglang.launch_server --model m", SGLANG | {"port": "81"}),
        ("docker run -p 81:8000 nvcr.io/nim/meta/llama-3.1-8b-instruct:latest", {"port": "81"}),
        ("vllm serve m --port 1 & vllm serve m --port 2 & vllm-router --port 3", VLLM | {"port": "3"}),
        ("python -m dynamo.frontend --http-port 81 & python -m dynamo.vllm --model m", {"port": "81"}),
        ("sglang serve --model m --dp 2", SGLANG | {"replicas": "2"}),
        (
            "sglang serve --model m --tp 8 --dp-size 8 --enable-dp-attention",
            SGLANG | {"tp": "8", "attention_dp": "8", "replicas": "1"},
        ),
        ("sglang serve --model m --tp-size 2 --attn-dp-size 2", SGLANG | {"tp": "2", "attention_dp": "2"}),
        (
            "vllm serve m -dp 8 --enable-expert-parallel --max-num-seqs 16",
            VLLM | {"ep": "8", "replicas": "8", "max_batch": "16"},
        ),
        (
            "trtllm-serve m --tp_size 8 --ep_size 8 --enable_attention_dp",
            TRTLLM | {"tp": "8", "ep": "8", "attention_dp": "8"},
        ),
    ],
)
def test_a_command_is_read_as_its_program_reads_it(command, facts):
    assert read(command) == facts


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --port $PORT",
        "vllm serve m --port 99999",
        "vllm serve m --ssl-certfile cert.pem",
        "vllm serve m --config missing.yaml",
        "vllm serve m --port 1 & vllm serve m --port 2",
        f"docker run {IMAGE} m",
        f"docker run -p 8000 {IMAGE} m",
        f"docker run -p 9000:8000 {IMAGE} m --port 81",
        "docker compose up",
        "ssh gpu-box vllm serve m",
        "srun --gpus 8 vllm serve m",
    ],
)
def test_no_port_is_given_when_in_doubt(command):
    assert "port" not in read(command)


def test_a_file_of_settings_is_read_and_the_flags_win(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/a.yaml").write_bytes(
        b"\xef\xbb\xbf# mine\r\nmodel: m\r\nport: 81\r\ntensor_parallel_size: 2\r\nmax-num-seqs: 4\r\n"
        b"enable-chunked-prefill: false\r\n"
    )
    expected = VLLM | {"port": "81", "tp": "4", "max_batch": "4", "chunked_prefill": "no"}
    assert read("cd conf && vllm serve --config a.yaml -tp 4", tmp_path) == expected
    assert read(f"docker run -v $PWD/conf:/c -p 81:81 {IMAGE} --config /c/a.yaml -tp 4", tmp_path) == expected
    assert "config" in read(f"docker run -p 81:81 {IMAGE} --config conf/a.yaml", tmp_path)  # it is not mounted


def test_trtllms_nested_settings_are_read_and_one_that_a_flag_disputes_is_unknown(tmp_path):
    (tmp_path / "a.yml").write_text("max_batch_size: 8\nkv_cache_config:\n  dtype: fp8\nenable_chunked_prefill: true")
    facts = read("trtllm-serve m --max_batch_size 64 --extra_llm_api_options a.yml", tmp_path)
    assert facts == TRTLLM | {"kv_dtype": "fp8", "chunked_prefill": "yes"}


_WORDS = [
    "docker",
    "vllm",
    "serve",
    IMAGE,
    "-p",
    "-v",
    "--port",
    "1:8000",
    ":",
    "-c",
    "'",
    "&&",
    "cd",
    "--config",
    "-ep",
]


@given(st.lists(st.sampled_from(_WORDS) | st.text(max_size=4), max_size=12))
def test_any_words_give_a_usable_port_or_none(words):
    assert 0 < int(command_facts(words).get("port", 1)) < 2**16
