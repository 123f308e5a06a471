"""`roofcal watch --prometheus`. The `servers` tests need Debian's prometheus and promtool."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

import roofcal
from roofcal.harness.flags.watch import WatchOptions
from roofcal.harness.measure.watch_sources import open_source
from roofcal.loadgen.server.http import Session
from tests.harness.test_calibrate_real_servers import free_port
from tests.harness.watched import DECLARED, START_S, arrivals, overloaded_req_s, pages

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


def test_queries_cover_the_period_and_carry_no_key_that_was_meant_for_the_llm_server(monkeypatch):
    asked = []

    def get(session, route, timeout_s):
        query = {key: values[0] for key, values in parse_qs(urlsplit(route).query).items()}
        asked.append((query["query"].partition('",')[2], float(query["time"]), dict(session.endpoint.headers)))
        series = {
            "metric": {"__name__": "vllm:num_requests_running", "instance": "a:1"},
            "values": [[asked[-1][1], "2"]],
        }
        return 200, json.dumps({"status": "success", "data": {"result": [series]}}).encode()

    monkeypatch.setattr(Session, "get", get)
    monkeypatch.setenv("ROOFCAL_API_KEY", "for-the-llm-server")
    options = WatchOptions.parse(prometheus="127.0.0.1:1", selector='{job="x"}', end=1_800_000_400, duration=400)
    assert [(one.at_s - START_S, one.source) for one in open_source(options).scrapes()] == [(300, "a:1"), (400, "a:1")]
    assert asked == [('job="x"}[300000ms]', START_S + 300, {}), ('job="x"}[100000ms]', START_S + 400, {})]


@contextmanager
def prometheus(folder, config):
    (folder / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={folder}/config.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("ready to receive" in line for line in server.stderr)
            yield address
        finally:
            server.terminate()


@pytest.mark.servers
@needs_prometheus
def test_twenty_minutes_of_two_replicas_beside_another_model(tmp_path, cli):
    start_s, requests = int(time.time()) - 7200, arrivals(phase_s=200)
    servers = {
        'instance="a:1",model_name="m"': requests,
        'instance="b:1",model_name="m"': arrivals(phase_s=200, seed=1),
    }
    servers['instance="c:1",model_name="other"'] = []
    lines = [
        f"{name}{{{','.join(filter(None, (who, labels)))}}} {value} {start_s + at_s - START_S + 0.37 * number}\n"
        for number, (who, own) in enumerate(servers.items())
        for at_s, page in pages(own, until_s=1200, every_s=15)
        for name, labels, value in re.findall(r"(?m)^([\w:]+)(?:\{(.*)\})? (\S+)$", page)
    ]
    (tmp_path / "history.om").write_text("".join(lines) + "# EOF\n")
    backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", tmp_path / "history.om", tmp_path / "data"]
    subprocess.run(backfill, check=True, capture_output=True)
    flags = DECLARED | {"archive": tmp_path}
    with prometheus(tmp_path, {}) as address:
        period = {"prometheus": address, "end": start_s + 1300, "duration": "30m"}
        record = roofcal.watch(**period, served_model="m", **flags)
        assert roofcal.watch(**period, selector='instance="a:1"', **flags).watch.sources == ["a:1"]
        for wrong, said in (
            ({}, "several models"),
            ({"selector": "job=="}, "--selector"),
            ({"end": 1e9}, "no metrics"),
        ):
            with pytest.raises(roofcal.InputError, match=said):
                roofcal.watch(**period | wrong, **flags)
    report = record.watch
    assert record.simulated
    assert report.replicas == 2
    assert record.conditions["server.kv_tokens"].value == 400_000
    assert report.measured["mfu"].value == pytest.approx(0.2, rel=0.1)
    assert report.measured["bandwidth_efficiency"].value == pytest.approx(0.3, rel=0.15)
    assert report.capacity_req_s.value == pytest.approx(2 * overloaded_req_s(requests), rel=0.1)
    assert roofcal.watch(scrapes=tmp_path / "history.om", served_model="m", **flags).watch.traffic == report.traffic


@pytest.mark.servers
@needs_prometheus
def test_what_prometheus_scraped_from_a_running_server(tmp_path, served_url):
    target = {"targets": [served_url.removeprefix("http://")]}
    config = {"scrape_configs": [{"job_name": "llm", "scrape_interval": "500ms", "static_configs": [target]}]}
    with prometheus(tmp_path, config) as address:
        while not httpx.get(f"http://{address}/api/v1/query?query=up==1", trust_env=False).json()["data"]["result"]:
            time.sleep(0.5)
        httpx.post(f"{served_url}/v1/completions", json={"prompt": [1] * 300, "max_tokens": 40}, trust_env=False)
        time.sleep(3)
        traffic = roofcal.watch(prometheus=address, selector='job="llm"', archive=tmp_path, **DECLARED).watch.traffic
    assert (traffic.requests, traffic.prompt_tokens, traffic.output_tokens) == (1, 300, 40)
