"""The task against the figures its authors published (github.com/z0u/sca2), and against closed forms."""

import colorsys
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sca
from sca.cli.main import main
from sca.report.ratios import compute_ratio
from sca.tasks.colour.data import ideal
from sca.tasks.colour.data.bounds import compute_bounds
from sca.tasks.colour.data.colours import convert_to_hsv, convert_to_rgb, get_colour_grid, get_hex_codes
from sca.tasks.colour.data.datasets import make_corpus, make_holdout, make_probe
from sca.tasks.colour.data.ops import compute_answer_distributions
from sca.tasks.colour.data.text import format_line, parse_line

PUBLISHED_ORACLE_EEM = {"mix": 0.422, "screen": 0.556, "multiply": 0.556, "exclusion": 0.556, "lighten": 1, "darken": 1}
PUBLISHED_ORACLE_EEM |= {"difference": 1, "hsvmix": 0.394, "hue-hsv": 0.831, "sat-hsv": 0.704, "value-hsv": 0.705}


def create_task(scale="paper", **settings):
    return sca.recipe(scale, task=settings).task


def run_bounds_command(capsys, *arguments):
    main(["bounds", "--json", *arguments])
    return json.loads(capsys.readouterr().out)


def test_published_bounds_of_eleven_ops(capsys):
    bounds = run_bounds_command(capsys, "--ops", "all")
    assert (bounds["ceiling"], bounds["floor"]) == pytest.approx((0.517, 0.109), abs=0.01)
    assert {op: row["told"] for op, row in bounds["per_op"].items()} == pytest.approx(PUBLISHED_ORACLE_EEM, abs=0.002)


@pytest.mark.parametrize(("k", "ceiling"), [(2, 0.500), (3, 0.613), (4, 0.673)])
def test_published_bounds_of_seven_ops(capsys, k, ceiling):
    bounds = run_bounds_command(capsys, "--examples", str(k))
    assert (bounds["ceiling"], bounds["floor"]) == pytest.approx((ceiling, 0.149), abs=0.01)


def test_bounds_are_of_the_configured_task(capsys):
    expected = run_bounds_command(capsys, "--contexts", "100", "--examples", "1", "--ops", "mix,difference")
    Path("config.yaml").write_text("recipe: {task: {examples: 1, ops: [mix, difference]}}")
    assert run_bounds_command(capsys, "--contexts", "100") == expected | {"source": "the recipe at fast scale"}


def test_bounds_take_an_experiment_and_name_their_task(capsys):
    experiment = "{recipe: {task: {op_noise: 0.1}}, conditions: {a: {}, b: {task: {examples: 2}}}}"
    Path("mine.yaml").write_text(f"experiments: {{mine: {experiment}}}")
    arguments = ["mine", "--scale", "smoke", "--contexts", "100", "--configfile", "mine.yaml"]
    actual = run_bounds_command(capsys, *arguments, "--condition", "b")["task"]
    assert (actual["levels"], actual["op_noise"], actual["examples"]) == (3, 0.1, 2)
    main(["bounds", *arguments])
    source, settings, *_ = capsys.readouterr().out.splitlines()
    assert source == "The task of mine at smoke scale (--condition gives the other tasks: b):"
    assert settings.endswith("op_noise: 0.1, cube_noise: 0.02, examples: 3")


def test_published_middle_band_and_null():
    task_config = create_task()
    fractions = {}
    concept = task_config.ops.index("difference")
    for k in range(1, 6):
        holdout = make_holdout(task_config.grammar, k, 28_572)
        posterior = holdout.posterior[holdout.op == concept, concept]
        fractions[k] = np.mean((posterior >= 0.5) & (posterior < 0.95))
    assert (fractions[3], np.mean(list(fractions.values()))) == pytest.approx((0.42, 0.31), abs=0.01)
    holdout = make_holdout(task_config.grammar, 3, 4000)
    null = compute_bounds(task_config.grammar, holdout, "difference")["null"]
    assert null[holdout.op == concept].mean() == pytest.approx(0.01, abs=0.01)


@pytest.mark.parametrize(("dropped", "confident"), [(None, 78), ("screen", 451)])
def test_published_confident_lighten_contexts(dropped, confident):
    grammar = create_task(ops=[op for op in PUBLISHED_ORACLE_EEM if op != dropped]).grammar
    holdout = make_holdout(grammar, 3, 20_000)
    lighten = grammar.ops.index("lighten")
    assert 2000 * np.mean(holdout.posterior[holdout.op == lighten, lighten] > 0.99) == pytest.approx(confident, abs=30)


def test_hsv_agrees_with_the_standard_library():
    rgb = get_colour_grid(6) / 5
    np.testing.assert_allclose(np.stack(convert_to_hsv(rgb), 1), [colorsys.rgb_to_hsv(*c) for c in rgb], atol=1e-12)
    np.testing.assert_allclose(convert_to_rgb(*convert_to_hsv(rgb)), rgb, atol=1e-12)


def test_rounding_error_gives_no_other_colour_a_probability():
    grammar = create_task(ops="all").grammar
    p = compute_answer_distributions(grammar, *np.random.default_rng(0).integers(216, size=(2, 3000)))
    np.testing.assert_allclose(p.sum(-1), 1)
    assert p[p > 0].min() > 1e-9
    assert ((p[:, grammar.ops.index("difference")] > 0).sum(-1) == 1).all()


def test_posterior_matches_the_closed_form():
    task_config = create_task("smoke", ops=["lighten", "darken"], concept="darken")
    matching_likelihood, other_likelihood = 0.68 + 0.02 / 27, 0.3 + 0.02 / 27
    posterior = sca.parse(task_config, "#f00 ? #0ff = #fff, #ff0 ? #f00 =").posterior()
    assert posterior["lighten"][0] == pytest.approx(matching_likelihood / (matching_likelihood + other_likelihood))


@given(st.integers(2, 4), st.sampled_from([0, 0.3, 0.9]), st.sampled_from([0, 0.1]), st.integers(1, 5))
def test_the_posterior_is_calibrated(levels, op_noise, cube_noise, k):
    """If sampler and likelihood agree, the mean posterior on the true op is the mean of Σ posterior²."""
    holdout = make_holdout(create_task(levels=levels, op_noise=op_noise, cube_noise=cube_noise).grammar, k, 1000)
    true_op_posterior = holdout.posterior[np.arange(7000), holdout.op]
    assert true_op_posterior.mean() == pytest.approx((holdout.posterior**2).sum(1).mean(), abs=0.012)


def test_the_null_is_uniform_over_other_ops_when_their_posterior_is_zero():
    np.testing.assert_allclose(ideal.normalise_weights(np.array([[1.0, 0, 0]]), np.array([0, 1, 1])), [[0, 0.5, 0.5]])


def test_a_withheld_op_is_only_noise_in_the_corpus():
    task_config = create_task("smoke", withhold="difference", examples=[1, 4])
    corpus = make_corpus(task_config)
    concept = task_config.ops.index("difference")
    queries = np.cumsum(corpus.examples + 1) - 1
    assert concept not in corpus.op
    assert set(corpus.examples) == {1, 4}
    assert (corpus.tokens[queries * 6 + 5] == 30).all()
    assert (corpus.sources[queries, concept] == 0).all()
    np.testing.assert_allclose(corpus.sources[queries - 1, concept], 0.3 / 6, rtol=1e-6)


def test_probe_and_holdout_are_different_draws():
    task_config = create_task("smoke", probe=20)
    assert not np.array_equal(make_probe(task_config).contexts, make_holdout(task_config.grammar, 3, 20).contexts)


def test_a_ratio_with_a_small_denominator_is_nan():
    np.testing.assert_array_equal(compute_ratio(1, np.array([0.5, 0.001, 0, -0.3])), [2, np.nan, np.nan, np.nan])


@given(st.integers(2, 8), st.integers(0, 4), st.integers(0, 99))
def test_text_round_trips(levels, k, seed):
    context = np.random.default_rng(seed).integers(levels**3, size=(k + 1, 3))
    line = format_line(context, get_hex_codes(levels))
    for variant in (line, line.upper(), line.replace(" ", ""), f" {line} ⏎\r\n"):
        np.testing.assert_array_equal(parse_line(variant, levels), context)
