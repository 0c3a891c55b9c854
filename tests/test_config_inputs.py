"""What a user types in a config is what sca reads, or is refused with its setting and line."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from snakemake.cli import parse_config

from sca import ScaError
from sca.settings.config import load_config
from sca.settings.files import parse_document, read_yaml
from sca.settings.layers import parse_config_entries
from sca.workflow.job_keys import Project

CONDITIONS = "experiments:\n  mine:\n    conditions:\n"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(10))


def load_text(text, **overrides):
    Path("mine.yaml").write_text(text)
    return load_config(Path("mine.yaml"), **overrides)


@pytest.mark.parametrize("setting", ["anchor: null", "anchor:", "labels: 0.1", "seeds: [1]", "from: a", "terms: null"])
@pytest.mark.parametrize("control", ["control:", "control: {description: No anchor.}"])
def test_a_setting_at_the_depth_of_its_condition_is_refused_with_its_line(control, setting):
    name = setting.partition(":")[0]
    with pytest.raises(ScaError, match=rf"conditions.{name}: `{name}` is a setting .* \(line 5 of mine.yaml\)"):
        load_text(f"{CONDITIONS}      {control}\n      {setting}\n")


def test_a_condition_may_be_blank_or_have_the_name_of_a_setting():
    assert list(load_text(f"{CONDITIONS}      plain:\n      anchor: {{}}").get_experiment("mine").anchored) == [
        "plain",
        "anchor",
    ]


@pytest.mark.parametrize(
    "group", ["experiments", "recipe", "scales", "edits", "erasure", "gates", "plugins", "sections"]
)
def test_a_bare_group_overrides_nothing(group):
    assert load_text(f"{group}:\n  # commented out\n").model_dump() == load_config().model_dump()


@pytest.mark.parametrize(
    ("text", "message", "line"),
    [
        ("experiments:\nmine: {conditions: {a: {}}}", "mine: unknown setting 'mine'", 2),
        ("experiments:\n  demo:\n", "experiments.demo: has no value", 2),
        ("experiments:\n  demo:\n    amend: true\n    conditions:\n      hinge:", "hinge: null cannot amend", 5),
        ("recipe:\n  terms:\n    sparse:", "recipe.terms.sparse: null switches a term off", 3),
        (f"{CONDITIONS}      a:\n    recipe:\n      terms: {{sparse: }}", "recipe.terms.sparse: null switches", 6),
        (f"{CONDITIONS}      a:\n      anchor:\n        pull: {{cap: 0.9}}", "anchor.pull: unknown setting", 6),
        (
            f"{CONDITIONS}      a:\n        anchor: false",
            "a.anchor: expected a mapping of settings, such as {}, or null",
            5,
        ),
        ("recipe:\n  anchor: true", "recipe.anchor: expected a mapping of settings, such as {}, or null", 2),
        ("device: gpu", "device: unknown value 'gpu'. Did you mean 'cuda'?", 1),
        ("recipe:\n  anchor:\n    pull: {weight: -1}", "recipe.anchor.pull.weight: should be greater", 3),
        ("recipe:\n  anchor:\n    pull: {weight: {0: 0, 1: -1}}", "recipe.anchor.pull.weight: should be greater", 3),
        ("recipe:\n  anchor:\n    repel: {weight: [0.2, -1]}", "recipe.anchor.repel.weight: should be greater", 3),
        (f"{CONDITIONS}      a: {{seeds: -1}}", "a.seeds: should be greater", 4),
        (f"{CONDITIONS}      a: {{terms: 3}}", "a.terms: expected a mapping", 4),
        (f"{CONDITIONS}      a: {{objective: rmuu, labels: 1}}", "a.objective: unknown objective 'rmuu'", 4),
        (f"{CONDITIONS}      a:\n    sections:\n      - edit: {{sedes: 1}}", "edit.sedes: unknown setting", 6),
    ],
)
def test_a_bad_setting_is_named_as_typed_with_its_line(text, message, line):
    with pytest.raises(ScaError, match=rf"{re.escape(message)}.* \(line {line} of mine.yaml\)$"):
        config = load_text(text)
        config.get_scaled_recipe()
        Project(config)["mine"]


def test_an_overridden_setting_is_not_attributed_to_the_file():
    with pytest.raises(ScaError, match=r"Valid: cpu, cuda\.$"):
        load_text("device: cpu", device="tpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "more than 100,000 values once its aliases are expanded"),
        ("a: " + "[" * 2000 + "]" * 2000, "line 1 is nested more than 20 deep"),
        ("a: &a [*a]", "does an alias refer to itself"),
        ("a: !!int x", "not valid YAML"),
        ("a: !!bool x", "not valid YAML"),
    ],
    ids=["aliases", "brackets", "cycle", "int", "bool"],
)
def test_degenerate_yaml_gets_a_short_error(text, message):
    with pytest.raises(ScaError, match=message) as error:
        load_text(text)
    assert len(str(error.value)) < 200


def test_an_impossible_date_is_text():
    assert load_text("experiments: {demo: {title: 2026-02-30}}").get_experiment("demo").title == "2026-02-30"


@pytest.mark.parametrize(
    "template",
    [
        "measurements: {own: %s}",
        "recipe: {terms: {own: %s}}",
        "scales: {smoke: {terms: {own: %s}}}",
        "experiments: {x.1: {conditions: {a: {objective: {own: %s}}}}}",
        "experiments: {x: {conditions: {a: {sweep: {removal: [{own: %s}]}}}}}",
        "experiments: {x: {sweep: {terms.own: %s}}}",
        "experiments: {x: {sections: [{own: %s}]}}",
    ],
)
def test_a_plugin_setting_keeps_its_type_under_the_name_of_a_text_setting(template):
    settings = parse_document(template % "{scale: 0.5, name: '007', ops: [1, true], by: {1: a}}", "test").settings
    assert repr({"scale": 0.5, "name": "007", "ops": [1, True], "by": {1: "a"}}) in repr(settings)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
SCALARS |= st.sampled_from(["007", "null", "1e5", "#f00", "", "a=b"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=5
)


@given(VALUES)
def test_a_config_entry_is_parsed_like_a_file(value):
    expected = {"echo": {"count": value}}
    entries = [f"measurements={json.dumps(expected)}", "stack_size=null", "store=007"]
    actual = parse_config_entries(entries, parse_config(entries))
    assert repr(actual) == repr({"measurements": expected, "stack_size": None, "store": "007"})
    Path("mine.yaml").write_text("\n".join(entry.replace("=", ": ", 1) for entry in entries))
    assert repr(actual) == repr(read_yaml(Path("mine.yaml")))


def test_typed_values_from_the_snakemake_api_are_kept():
    values = {"recipe": {"anchor": None}}
    assert parse_config_entries(["recipe={'anchor': None}"], values) == values


def test_snakemake_passes_typed_config_values(fresh):
    assert fresh.count_pending_jobs("results/tiny/data/base/probe.npz", "--config", "stack_size=null") == {"probe": 1}
