"""Separate pools in `predict`, `check`, `fit`, `serve` and `calibrate`."""

import asyncio
import csv
import json

import pytest

from roofcal.calibration.model.scheduler import Request
from roofcal.harness.flags.measure import ServeOptions
from roofcal.harness.resolve import resolve_deployment
from roofcal.harness.simserver.pools import PacedPools
from roofcal.harness.simserver.serve import serving
from tests.harness.answers import ROOFLINE, ask, store

POOLS = "--gpu h100 --model llama-3.1-8b --prefill-workers 1 --decode-workers 3"
LOAD = "--prompt-tokens 4k --output-tokens 100 --concurrency 600"


def test_check_holds_a_claim_to_the_prefill_pools_flops(cli):
    # One H100 prefills 989 / 60.0 = 16.5 such prompts a second, which is 1,648 output tok/s. Four would do 6,400.
    answer = ask(cli, f"check {POOLS} {LOAD} --dtype bf16 --tok-s 2000 --price 1.8")
    assert (answer["verdict"], answer["ceiling_tok_s"]) == ("impossible", pytest.approx(1648, rel=0.01))
    assert answer["usd_per_mtok"] == pytest.approx(1.0)


def test_predict_pays_for_both_pools(cli, tmp_path):
    store(tmp_path, engine=ROOFLINE)
    answer = ask(cli, f"predict --calibration latest {POOLS} {LOAD} --price 2")
    assert (answer["usd_per_hour"], answer["rows"][0]["output_tok_s"]) == (8, pytest.approx(824, rel=0.01))


def test_the_pools_can_vary_within_a_series_of_a_fit(cli, tmp_path):
    header = "series,gpu,model,prompt_tokens,output_tokens,concurrency,prefill_workers,decode_workers,decode_tp"
    rows = [f"s,h100,llama-3.1-8b,4000,100,900,{workers},2,2" for workers in (1, 3)]
    (tmp_path / "rows.csv").write_text("\n".join([header, *rows]))
    ask(cli, "fit rows.csv --out out.csv")
    one, three = (
        float(row["predicted_output_tok_s"]) for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    )
    assert three == pytest.approx(3 * one, rel=0.01)


def test_the_simulated_server_does_not_count_a_transferred_prompt_as_cache_hits():
    deployment = resolve_deployment(gpu="h100", model="llama-3.1-8b", prefill_workers=1, decode_workers=2)
    request, tokens = Request(100, 3), []

    async def serve():
        pools = PacedPools(deployment, ROOFLINE, lambda *step: 0.001)
        stepping = asyncio.create_task(pools.run())
        await pools.generate(request, tokens.append)
        stepping.cancel()

    asyncio.run(serve())
    assert (tokens, request.cached) == ([1, 2, 3], 0)


@pytest.mark.servers
@pytest.mark.timeout(400)
def test_a_calibration_finds_the_factors_of_simulated_pools(roofcal):
    pools = {"prefill_workers": 1, "prefill_tp": 2, "decode_workers": 2}
    with serving(ServeOptions.parse(port=0, max_batch=16, bandwidth_efficiency=0.4, mfu=0.3, **pools)) as url:
        done = roofcal("calibrate", "--url", url, "--quick", "--json", timeout=380)
    answer = json.loads(done.stdout)
    factors = answer["factors"]["engine"]
    assert factors["mfu"]["value"] == pytest.approx(0.3, rel=0.1)
    assert factors["bandwidth_efficiency"]["value"] == pytest.approx(0.4, rel=0.15)
    assert not [gap for gap in answer["gaps"] if gap["conclusive"]]
