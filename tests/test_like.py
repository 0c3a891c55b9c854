"""`like: experiment/condition`."""

import pytest
from support import get_run_key

import sca
from sca.settings.config import load_config
from sca.workflow.job_keys import Project

EARLIER = {
    "seeds": [5, 6],
    "recipe": {"training": {"rate": 0.02}},
    "conditions": {
        "control": {"anchor": None},
        "base": {"anchor": {"label_rate": 0.3}},
        "capped": {"like": "base", "sweep": {"anchor.pull.cap": [0.6, 0.8]}, "seeds": 5},
        "fork": {"from": "control"},
    },
}


def load_project(conditions, earlier=EARLIER, **settings):
    experiments = {"earlier": earlier, "later": {"conditions": conditions, **settings}}
    return Project(load_config(scale="smoke", experiments=experiments))


def test_a_reused_condition_has_the_keys_and_seeds_of_the_original():
    conditions = {
        "control": {"like": "earlier/control"},
        "all": {"like": "earlier/capped"},
        "one": {"like": "earlier/capped-cap-0.8"},
        "fork": {"like": "earlier/fork", "from": "control"},
        "longer": {"like": "one", "training": {"length": 2}},
        "own": {},
    }
    project = load_project(conditions, recipe={"training": {"rate": 0.03, "records": 2}})
    originals = {"control": "control", "all-cap-0.6": "capped-cap-0.6", "one": "capped-cap-0.8", "fork": "fork"}
    for name, original in originals.items():
        assert get_run_key(project["later"], name, 5) == get_run_key(project["earlier"], original, 5)
    resolved = project["later"].experiment.conditions
    assert [resolved[name].seeds for name in ("control", "one", "own")] == [(5, 6), (5,), (5, 6)]
    longer = resolved["longer"].recipe
    assert (longer.training.rate, longer.training.length, longer.anchor.pull.cap) == (0.02, 2, 0.8)
    assert resolved["own"].recipe.training.rate == 0.03
    assert load_project(conditions, seeds=9)["later"].experiment.conditions["one"].seeds == (9,)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ("earler/base", "a.like: unknown experiment 'earler'.*'earlier'"),
        ("earlier/capped-cap-0.7", "a.like: unknown condition.*capped-cap-0.[68]"),
        ("earlier/fork", "is a fork"),
        ("earlier/loop", "a cycle of `like`"),
    ],
)
def test_an_invalid_reference_is_named(like, message):
    earlier = EARLIER | {"conditions": EARLIER["conditions"] | {"loop": {"like": "later/a"}}}
    with pytest.raises(sca.ScaError, match=message):
        load_project({"a": {"like": like}}, earlier)["later"]
