"""The README, the manual and the Makefile do what they say."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The make that runs these tests must not pass its own variables on.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS", "ARGS"))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace(" && ", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def dry_run(*words, **environment):
    done = subprocess.run(
        ["make", "-n", *words], cwd=ROOT, env=ENVIRONMENT | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return shlex.split(done.stdout.splitlines()[-1])


def test_make_passes_its_variables_on_as_flags():
    words = dry_run("calibrate", "MODEL=llama-3.1-70b", "DTYPE=fp8", "TP=2", "URL=http://host:8000/?a=1&b='$x'")
    assert words[1:] == [
        "calibrate",
        "--url",
        "http://host:8000/?a=1&b='$x'",
        "--model",
        "llama-3.1-70b",
        "--dtype",
        "fp8",
        "--tp",
        "2",
    ]


def test_make_takes_no_flag_from_the_environment():
    assert dry_run("calibrate", MODEL="another-tools", URL="http://elsewhere")[1:] == ["calibrate"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_targets_and_flags_exist(page, cli):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    makefile = (ROOT / "Makefile").read_text()
    assert set(re.findall(r"`make ([a-z-]+)", text)) <= set(re.findall(r"^([a-z-]+):", makefile, re.MULTILINE))
    for words in commands(page):
        if words[0] == "roofcal":
            manual = cli(*words[1 : 3 if words[1] == "results" else 2], "--help").stdout
            assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--[a-z-]+", manual))


@pytest.fixture
def address(served_url):
    return served_url.removeprefix("http://")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_readmes_commands_run(roofcal, address):
    ran = 0
    for words in commands(ROOT / "README.md"):
        words = [word.replace("localhost:8000", address) for word in words]
        if words == ["make", "test"]:
            assert "pytest" in dry_run("test")
            continue
        # Through make's own recipe, but in a scratch folder.
        done = roofcal(*(dry_run(*words[1:]) if words[0] == "make" else words)[1:])
        assert (done.returncode, bool(done.stdout)) == (0, True), (words, done.stderr)
        ran += 1
    assert ran >= 8


@pytest.mark.slow
def test_the_apis_example_runs(tmp_path):
    [example] = blocks(ROOT / "docs/api.md", "python")
    code = example + "print(len(frame))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["2"], done.stderr
