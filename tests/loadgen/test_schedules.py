from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcal.loadgen.workload.lengths import parse_lengths
from roofcal.loadgen.workload.schedules import closed_loop, fit_context, open_loop
from roofcal.results.errors import InputError
from roofcal.results.schema.requests import Schedule


def draws(text):
    return parse_lengths(text, "--x").draw(200_000, np.random.default_rng(0))


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (4, 0.5), (inf, 0)])
def test_gaps_have_the_rate_and_the_variation_of_their_gamma(burstiness, variation):
    gaps = np.diff(open_loop(50, 1, 1, requests=200_000, burstiness=burstiness).arrival_s)
    assert gaps.mean() == pytest.approx(0.02, rel=0.02)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.03)


def test_a_run_ends_at_the_first_of_its_limits():
    assert len(open_loop(10, 1, 1, duration_s=3, burstiness=inf)) == 30
    assert len(open_loop(10, 1, 1, duration_s=3, requests=7)) == 7
    assert 99.5 < open_loop(100, 1, 1, duration_s=100, burstiness=0.1).arrival_s[-1] < 100
    assert open_loop(inf, 1, 1, requests=3).arrival_s.tolist() == [0, 0, 0]


def test_a_seed_fixes_arrivals_and_gives_the_same_lengths_at_any_load():
    lengths = [parse_lengths("10..1000", "--x")] * 2
    one, again, other = (open_loop(5, *lengths, requests=50, seed=seed) for seed in (1, 1, 2))
    assert one.arrival_s.tolist() == again.arrival_s.tolist() != other.arrival_s.tolist()
    assert one.output_tokens.tolist() != one.prompt_tokens.tolist() != other.prompt_tokens.tolist()
    for heavier in (open_loop(50, *lengths, duration_s=9, seed=1), closed_loop(4, *lengths, requests=80, seed=1)):
        assert heavier.prompt_tokens[:50].tolist() == one.prompt_tokens.tolist()


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("8k", 8000, 0),
        ("1,024", 1024, 0),
        ("100..1k", 550, 260),  # 901 / sqrt(12)
        ("100-1,000", 550, 260),
        ("uniform:100,1000", 550, 260),
        ("normal:1k,200", 1000, 200),
        ("lognormal:1000,800", 1000, 800),
        ("exponential:200", 200, 200),
    ],
)
def test_distributions_have_their_moments(text, mean, deviation):
    drawn = draws(text)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), rel=0.02)


def test_production_percentiles_come_back():
    drawn = draws("p50=1,000, p90=4k, p99=12k, min=200, max=16k")
    assert np.percentile(drawn, [50, 90, 99]) == pytest.approx([1000, 4000, 12_000], rel=0.03)
    assert (drawn.min(), drawn.max()) == (200, 16_000)
    assert np.median(draws("min=10,median=100,max=5000")) == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize(
    "text", ["0", "-5", "1.5", "", "9..3", "zipf:1", "normal:5", "p50=9", "p50=9,p99=3", "p50=1,p50=2", "p500=1", "1e9"]
)
def test_bad_lengths_name_the_flag(text):
    with pytest.raises(InputError, match="--x"):
        parse_lengths(text, "--x")


@given(st.lists(st.sampled_from(["p50=", "p99.9=", "min=", "max=", "normal:", "10", "2k", ",", "..", "0"]), max_size=9))
def test_lengths_are_refused_or_positive_and_survive_being_written(words):
    try:
        lengths = parse_lengths("".join(words), "--x")
    except InputError:
        return
    assert lengths.draw(50, np.random.default_rng(0)).min() >= 1
    assert parse_lengths(str(lengths), "--x") == lengths


def test_fitting_the_context_shortens_only_what_is_too_long():
    fitted = fit_context(Schedule(np.zeros(4), np.array([50, 200, 10, 500]), np.array([50, 20, 200, 500])), 100)
    assert (fitted.prompt_tokens.tolist(), fitted.output_tokens.tolist()) == ([50, 80, 10, 50], [50, 20, 90, 50])
