"""What passes between sca and a plugin keeps its value and type, and neither side can overwrite the other's."""

import copy
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, FakeResults, build_target, create_smoke_run, create_trainer

import sca
from sca.report.results import join_measurement
from sca.report.typed_csv import flatten_labels, read_typed_csv, write_typed_csv
from sca.settings.components import DECLARED
from sca.settings.config import load_config
from sca.tasks.colour.data.datasets import make_corpus
from sca.tasks.colour.data.ops import compute_op_results
from sca.tasks.colour.model.reference import Sublayers
from sca.tasks.colour.training.objective import ObjectiveTrainer
from sca.workflow.job_keys import Project


def compute_first_step(**overrides):
    """Return the losses and gradients of a run's first step, on the plain model."""
    run = create_smoke_run(**overrides)
    task, sublayers = run.recipe.task, Sublayers(run.recipe.model)
    if run.recipe.objective:
        stack = ObjectiveTrainer([run], {task: make_corpus(task)}, sublayers, CPU, sublayers)
    else:
        stack = create_trainer([run])
    batches, schedule = stack.draw_batches(8)
    losses = stack.compute_losses(batches.select_step(7), schedule[7])
    return losses.detach(), stack.compute_gradients(losses)


def test_an_op_may_write_to_its_operands():
    @sca.op("in-place")
    def copy_red_in_place(a, b):
        a[..., 0] = b[..., 0]
        b[...] = 0
        return a

    sca.op("pure")(lambda a, b: np.concatenate([b[..., :1], a[..., 1:]], -1))
    task = sca.recipe("smoke", task={"ops": ["difference", "in-place", "pure"]}).task
    assert len(set(dict(task.custom).values())) == 1
    np.testing.assert_array_equal(compute_op_results(task.grammar)[:, :, 1], compute_op_results(task.grammar)[:, :, 2])
    answers = sca.parse(task, "#ff8 ? #008 =").predictive("floor").iloc[0]
    assert answers["#0f8"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda a, b: np.random.default_rng().random(a.shape), "gave different answers on two calls"),
        (lambda a, b: sys.exit(0), r"failed at line \d+ of test_plugin_data.py: it called sys.exit\(0\)"),
    ],
)
def test_an_op_that_is_random_or_exits_is_refused(rule, message):
    sca.op("own")(rule)
    with pytest.raises(sca.ScaError, match=f"the op 'own' {message}"):
        sca.recipe("smoke", task={"ops": ["difference", "own"]})


def test_a_plugin_that_exits_as_it_loads_is_a_failure():
    Path("exits.py").write_text("import sys\nsys.exit(0)")
    with pytest.raises(sca.ScaError, match=re.escape("did not load at line 2 of exits.py: it called sys.exit(0)")):
        load_config(plugins="exits.py")


def overwrite_tensors(*tensors):
    for tensor in tensors:
        tensor.detach().zero_()


@pytest.mark.parametrize("stacked", [False, True])
def test_a_term_that_overwrites_its_inputs_changes_no_other_loss(stacked):
    def overwrite(states, batch, *schedule):
        overwrite_tensors(states, *(field for field in batch if isinstance(field, torch.Tensor)), *schedule)
        return torch.zeros(1)

    sca.term("b")(lambda states, batch: (states[1, ..., 1] * (batch.tokens + batch.position)).mean() * batch.progress)
    steps = []
    for function in (overwrite, lambda states, batch, *schedule: torch.zeros(1)):
        sca.term("a", stacked=stacked)((lambda recipes, device: function) if stacked else function)  # noqa: B023
        steps.append(compute_first_step(terms=["a", "b"]))
    torch.testing.assert_close(*steps, atol=0, rtol=0)


def test_an_objective_that_overwrites_its_inputs_changes_no_term():
    @sca.objective("own")
    def compute_loss(step, overwrite=False):
        lines = step.lines
        if overwrite:
            overwrite_tensors(lines.tokens, *lines.positions, lines.targets.index, lines.targets.table, step.progress)
        return 0

    sca.term("b")(lambda states, batch: states[1, ..., 1].mean() * batch.progress)
    steps = [compute_first_step(labels=1, terms="b", objective={"own": {"overwrite": flag}}) for flag in (True, False)]
    torch.testing.assert_close(*steps, atol=0, rtol=0)


def test_a_visitor_may_edit_states_in_place():
    sca.objective("a")(lambda step: step.loss(step.lines, visit=lambda index, h: h.mul_(0.5)))
    sca.objective("b")(lambda step: step.loss(step.lines, visit=lambda index, h: h * 0.5))
    torch.testing.assert_close(*(compute_first_step(labels=1, objective=name) for name in "ab"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "term",
    [
        lambda states: states.detach().abs().mean(),
        lambda states: (states > 0).float().mean(),
        lambda states: torch.tensor(states.abs().mean().item(), requires_grad=True),
        lambda states: torch.nn.Linear(16, 1)(states.detach()).mean(),
    ],
)
def test_a_detached_term_is_refused(term):
    sca.term("own")(term)
    with pytest.raises(sca.ScaError, match="the term 'own' returned a tensor that is detached"):
        compute_first_step(terms="own")


def test_a_detached_objective_is_refused():
    sca.objective("own")(lambda step: step.loss(step.lines).detach())
    with pytest.raises(sca.ScaError, match="the objective 'own' returned a tensor that is detached"):
        compute_first_step(labels=1, objective="own")


@pytest.mark.parametrize(
    ("default", "value", "expected"),
    [
        (1, "3", 3),
        (1, "0.5", 0.5),
        (1, 0.5, 0.5),
        (1, None, None),
        (0.1, "0.2", 0.2),
        (None, True, True),
        (None, "007", "007"),
        (None, [1, [2]], [1, [2]]),
        ([0], [1, 2], [1, 2]),
        ((0,), [1, 2], (1, 2)),
    ],
)
def test_a_setting_reaches_a_term_with_its_type(default, value, expected):
    received = []
    sca.term("own")(lambda states, setting=default: received.append(setting) or 0)
    compute_first_step(terms={"own": {"setting": value}})
    assert repr(received) == repr([expected])


def test_a_section_cannot_change_the_experiment_or_its_own_settings():
    @sca.section("own")
    def clear_inputs(results, names=None):
        for container in (results.experiment.conditions, results.experiment.edits, results.inputs, names["a"]):
            container.clear()

    known = FakeResults(conditions={"a": {}}, sections=[{"own": {"names": {"a": [1]}}}])
    known.write_table("runs", pd.DataFrame({"seed": [1]}))
    expected = copy.deepcopy(vars(known))
    known.call_component(DECLARED["section"]["own"], known.experiment.sections[0])
    assert vars(known) == expected


@pytest.mark.parametrize(
    ("decorator", "message"),
    [
        (sca.measurement("own", files="a.csv"), "cannot have `files`"),
        (sca.table("own", snapshots=True), "lists no `files`"),
        (sca.section("own", takes="seed"), "unknown option 'seed'. Did you mean 'seeds'"),
    ],
)
def test_a_decorator_argument_without_effect_is_refused(decorator, message):
    with pytest.raises(sca.ScaError, match=message):
        decorator(lambda results: None)


def test_a_section_option_that_would_not_reach_its_parameter_is_refused():
    sca.section("own")(lambda results, label="a": label)
    with pytest.raises(sca.ScaError, match="own.label: every section has this option"):
        Project(load_config(experiments={"demo": {"sections": [{"own": {"label": "b"}}]}}))["demo"]


TEXTS = st.sampled_from(["007", "1e5", "nan", "True", "NA", " 1"]) | st.text('a1,"\r\n é', max_size=4)


@given(st.lists(st.tuples(st.none() | TEXTS, st.integers(-(2**63), 2**63 - 1), st.floats(), st.booleans())), TEXTS)
def test_a_table_reads_back_as_it_was_written(rows, text):
    frame = pd.DataFrame([(text, 0, 0.5, True), *rows], columns=["code", "value", "token", 'a, "b"'])
    for expected in (frame, frame[["code"]], frame[["token"]]):
        write_typed_csv(expected, Path("table.csv"), "the table")
        pd.testing.assert_frame_equal(read_typed_csv(Path("table.csv")), expected, check_exact=True)


def test_labels_become_columns_and_what_a_table_cannot_hold_is_refused():
    frame = pd.DataFrame({"op": ["a"], "eem": [1.0]})
    assert list(flatten_labels(frame.groupby("op").agg(["min", "max"]), "it")) == ["op", "eem_min", "eem_max"]
    assert flatten_labels(frame.set_axis([700]), "it")["index"].tolist() == [700]
    with pytest.raises(sca.ScaError, match="two columns or index levels named 'op'"):
        flatten_labels(frame.set_index("op", drop=False), "it")
    with pytest.raises(sca.ScaError, match="the column 'eem' of it has a cell of type ndarray"):
        write_typed_csv(frame.assign(eem=[np.zeros(2000)]), Path("table.csv"), "it")


def test_a_joined_measurement_keeps_integers_and_row_labels_when_runs_differ():
    known = FakeResults(conditions={"a": {}})
    for seed, columns in enumerate([{"index": [1], "count": [5]}, {"count": [6]}, {}], 1):
        known.write_table(f"runs/a/{seed}/own.parquet", pd.DataFrame(columns))
    expected = pd.DataFrame({"condition": "a", "seed": [1, 2], "index": [1, 0], "count": [5, 6]})
    pd.testing.assert_frame_equal(join_measurement(known, "own.parquet"), expected)


PLUGIN = """
import pandas as pd
import sca

@sca.measurement("own")
def measure(model):
    columns = {"code": ["000", "007", "1e5"], "value": [2.0, 9.0, 10.0], "token": [2, 9, 10]}
    return pd.DataFrame(columns, index=["red", "green", "blue"])

@sca.table("first", tables="own")
def copy_table(own):
    return own

@sca.table("second", tables="first")
def save_table(first):
    first.to_pickle("received.pickle")
    return first
"""


def test_a_measurement_reaches_later_tables_with_its_labels_and_types():
    Path("own.py").write_text(PLUGIN)
    experiments = {"x": {"seeds": 1, "conditions": {"007": {}}}}
    artifacts = Project(load_config(scale="smoke", plugins="own.py", experiments=experiments))["x"]
    build_target(artifacts, "tables/second.csv")
    expected = DECLARED["measurement"]["own"].function(None).reset_index().assign(condition="007", seed=1)
    pd.testing.assert_frame_equal(pd.read_pickle("received.pickle"), expected, check_like=True)
