import shlex

import pytest

from roofcal.results.store.redact import redact_command, redact_line, redact_url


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
