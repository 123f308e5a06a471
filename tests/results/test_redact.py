import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.results.store.redact import redact_body, redact_command, redact_line, redact_url


@pytest.mark.parametrize(
    "line",
    [
        "load --url http://me:s3cr3t@host/v1",
        "load --url=me:s3cr3t@host:8000",
        "load --url 'http://me:s3cr3t/x#y@host/v1'",
        "load --url host:8000/v1?key=s3cr3t",
        "load --header 'X-Team: s3cr3t'",
        "load --header=Authorization:s3cr3t",
        "load --header s3cr3t",
        """load --extra-body '{"api_key": "s3cr3t"}'""",
        "calibrate --launch 'vllm serve m --api-key first s3cr3t --port 1'",
        "calibrate --launch='vllm serve m --hf-token=s3cr3t'",
        "calibrate --launch 'HF_TOKEN=s3cr3t vllm serve m'",
        "calibrate --launch 'docker run -e VLLM_API_KEY=s3cr3t --env=DB_PASSWORD=s3cr3t image'",
        """calibrate --launch 'bash -c "A=1 AWS_SECRET_ACCESS_KEY=s3cr3t serve"'""",
        """calibrate --launch 'serve --api-key "s3cr3t'""",
        "calibrate --launch 'serve hf_s3cr3taaaaaaaaaaaaaaaaaaaaaaaa'",
    ],
)
def test_no_secret_is_left(line):
    clean = redact_command(shlex.split(line))
    assert "s3cr3t" not in " ".join(clean)
    assert clean[0] == line.split()[0]
    assert redact_command(clean) == clean


@pytest.mark.parametrize(
    "line",
    [
        "load --url http://[::1]:8000/v1 --api-key-env MY_KEY --kv-tokens 8k --slo ttft.p99=1s --price 2",
        """calibrate --launch 'CUDA_VISIBLE_DEVICES=0  vllm serve m --max-num-batched-tokens 8 --tokenizer "a b"'""",
        "calibrate --launch 'vllm serve m --api-key $MY_KEY'",
    ],
)
def test_other_words_are_kept(line):
    assert redact_command(shlex.split(line)) == shlex.split(line)


def test_a_url_keeps_its_address():
    assert redact_url("https://me:pw@host:8443/team/v1?key=1#x") == "https://host:8443/team/v1"


@pytest.mark.parametrize(
    "line",
    [
        "cd /srv;VLLM_API_KEY=zzz9 vllm serve m",
        ". v/bin/activate&&VLLM_API_KEY=zzz9 vllm serve m",
        "(HF_TOKEN=zzz9 vllm serve m)",
        "vllm serve m --api_key first zzz9",
        "vllm serve m \\\n--api-key zzz9",
        "vllm serve m#1 --api-key zzz9",
    ],
)
def test_a_secret_is_found_wherever_a_shell_would_split(line):
    assert "zzz9" not in redact_line(line)
    assert "serve" in redact_line(line)


SECRET_PLACES = [
    "HF_TOKEN_READ={} srun --export=A=b,VLLM_API_KEY={} vllm serve m",
    "ANYTHING={} vllm serve m",
    "https_proxy=http://me:{}@proxy:3128 vllm serve m",
    "env -i LICENCE={} vllm serve m",
    "export NGC={}; vllm serve m",
    "docker run -e NGC={} --env LICENCE={} -eX={} --label a={} vllm/vllm-openai --model m",
    "echo {} | docker login --password-stdin && docker run image",
    "echo -n {} | login",
    "printf %s '{}' > key; ./serve.sh {}",
    "sshpass -p {} ssh host 'vllm serve m --api-key {}'",
    "curl -u me:{} -H 'X-Team: {}' https://hooks.example/{} && vllm serve m",
    "mysql -p{}",
    "docker login -u me -p {} nvcr.io",
    "srun ./wrapper -p {}",
    "python unlock.py -m {}",
    "vllm serve m --api-k {}",
    "vllm serve m --api-key one {} --new-flag={}",
    "vllm serve m --api-key\n{}",
    "vllm serve m # the key is {}",
    "vllm serve 's3://bucket/m?sig={}' --tokenizer https://me:{}@hub/t",
    """vllm serve m --model-loader-extra-config '{{"s3": {{"accessId": "{}"}}, "list": ["{}"]}}'""",
    """vllm serve m --hf-overrides "{{'a': '{}'}}" """,
    "vllm serve m --kv-transfer-config.extra.login={}",
    "KEY=$(echo {}) OTHER=`echo {}` vllm serve m",
    "login <<< {}",
    "cat > .env <<EOF\n{}\nEOF",
    """python -c 'print("{}")'""",
    """bash -lc 'A={} vllm serve m --secret "{}"'""",
    "sbatch --wrap 'A={} vllm serve m'",
    "vllm serve m --new '{}",
]


@pytest.mark.parametrize("place", SECRET_PLACES)
@pytest.mark.parametrize("secret", ["swordfish", "80417395", "Zm9vYmFyMQ==", "A7K2M9Q4X1", "0f3a-99c1-b7e2"])
def test_a_launch_command_keeps_no_secret_whatever_it_is_called(place, secret):
    kept = redact_line(place.replace("{}", secret).replace("{{", "{").replace("}}", "}"))
    assert secret.rstrip("=") not in kept


@pytest.mark.parametrize(
    "line",
    [
        "CUDA_VISIBLE_DEVICES=0,1 VLLM_USE_V1=1 vllm serve meta-llama/Llama-3.1-70B -tp 2 --max-model-len 16k",
        "cd /srv && . .venv/bin/activate && timeout 3600 vllm serve m --port=8001 2>&1 | tee -a serve.log",
        'docker run --rm --gpus all --ipc=host -p 9000:8000 -v ~/hf:/hf -e HF_TOKEN -e A="$B" vllm/vllm-openai:v0.35.0 '
        "\\\n  --model Qwen/Qwen3-8B --gpu-memory-utilization 0.85 --kv-cache-dtype fp8_e4m3",
        "conda run -n serving python3.11 -m sglang.launch_server --model-path m --attention-backend fa3 > log",
        "trtllm-serve m --max_num_tokens 16384 --extra_llm_api_options ./options.yaml",
        """vllm serve m --speculative-config '{"method":"eagle3", "num_speculative_tokens":3}'""",
        "bash -c 'vllm serve m --max-num-seqs 1024'",
        "/env/bin/python -m roofcal.harness serve --port 41234 --gpu /tmp/gpu.json --mfu 0.2 --api-key-env MY_KEY",
    ],
)
def test_an_ordinary_launch_command_is_kept_as_typed_so_that_it_can_run_again(line):
    assert redact_line(line) == line


def test_only_the_values_are_withheld():
    line = "HF_TOKEN_READ=abc srun --export=A=b,KEY=c vllm serve m --new x --port 8001"
    assert (
        redact_line(line) == "HF_TOKEN_READ=REDACTED srun --export=A=REDACTED vllm serve m --new REDACTED --port 8001"
    )


@given(st.lists(st.sampled_from([*"ab-=$'\"\\ \n;|(){}<>#`", "vllm", "bash -c ", "--new "])).map("".join))
def test_any_text_can_be_redacted(line):
    assert redact_line(f"{line} ;\nLICENCE=swordfish x").count("swordfish") == 0


def test_a_body_keeps_its_sampling_settings_and_the_names_of_the_rest():
    settings = {
        "temperature": 0.7,
        "seed": 123456,
        "stop": ["\n", "<|end|>"],
        "stop_token_ids": [128009],
        "logit_bias": {"50256": -100},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert redact_body(json.dumps(settings)) == json.dumps(settings)
    private = {"clientSecret": "X", "user": "me", "account": 80417395, "auth": {"type": "a"}, "vendor": {"ids": ["b"]}}
    assert json.loads(redact_body(json.dumps(private))) == {
        **dict.fromkeys(private, "REDACTED"),
        "vendor": {"ids": ["REDACTED"]},
    }
    assert redact_body('{"top_k": 5} // swordfish') == '{"top_k": 5}'
    assert redact_body('{"swordfish') == "REDACTED"


def test_a_login_or_a_prompt_under_a_settings_name_is_withheld():
    secrets = {"db_config": "admin:hunter2", "ssh_host": "root:hunter3/x", "chat_template": "You are hunter4"}
    body = json.dumps(secrets | {"extra_headers": {"X-Config": "hunter5"}, "reasoning_effort": "low"})
    assert "hunter" not in redact_body(body)
    assert '"reasoning_effort": "low"' in redact_body(body)
    line = "vllm serve m --host 0.0.0.0 --config conf/a.yaml --chat-template t.jinja"
    assert redact_line(line) == line
