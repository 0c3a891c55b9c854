import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sca import ScaError
from sca.settings.config import load_config
from sca.settings.fields import check_name
from sca.workflow.job_keys import Project


def load_experiment(text):
    Path("mine.yaml").write_bytes(text if isinstance(text, bytes) else f"experiments: {{mine: {text}}}".encode())
    return Project(load_config(Path("mine.yaml"), scale="quick"))["mine"].experiment


@pytest.mark.parametrize(
    ("name", "run_count"), [("demo", 9), ("ex2.2.22", 44), ("ex2.2.18", 11), ("seeds", 48), ("recipes", 56)]
)
@pytest.mark.parametrize("scale", ["smoke", "quick", "fast", "paper"])
def test_shipped_experiments_resolve_and_share_one_stack_per_length_and_edited_pass(name, run_count, scale):
    actual = load_config(scale=scale).get_experiment(name)
    assert len(actual.runs) == run_count
    assert len({c.create_run(seed).stack_shape for c, seed in actual.runs}) == (2 if name in ("seeds", "demo") else 1)


def test_mappings_merge_while_lists_and_keyframes_replace():
    conditions = load_experiment("""{seeds: 1..3, conditions: {
        control: {anchor: null},
        a: {anchor: {pull: {weight: {0.5: 1}, cap: 0.9}}, task: {examples: [2, 1]}, seeds: [7]},
        b: {like: a, training: {length: 2}},
        c: {like: control, anchor: {redraw: false}}}}""").conditions
    pull = conditions["b"].recipe.anchor.pull
    assert (pull.weight, pull.cap, pull.slices) == (((0.5, 1),), 0.9, (0, 1, 2, 3))
    assert (conditions["a"].seeds, conditions["b"].seeds, conditions["b"].task_name) == ((7,), (1, 2, 3), "a")
    assert conditions["c"].changes == {"anchor.redraw": "false"}


def test_a_sweep_pairs_each_condition_with_the_control_at_its_values():
    actual = load_experiment("""{sweep: {task: {op_noise: [0.1, 0.3]}, anchor.pull.cap: [0.8, null]},
        conditions: {control: {anchor: null}, a: {}, other: {task: {op_noise: 0.2}, anchor: null}}}""")
    assert {name: c.control for name, c in actual.conditions.items()} == {
        "control-op_noise-0.1": "control-op_noise-0.1",
        "control-op_noise-0.3": "control-op_noise-0.3",
        "a-op_noise-0.1-cap-0.8": "control-op_noise-0.1",
        "a-op_noise-0.1-cap-null": "control-op_noise-0.1",
        "a-op_noise-0.3-cap-0.8": "control-op_noise-0.3",
        "a-op_noise-0.3-cap-null": "control-op_noise-0.3",
        "other": None,
    }


def test_swept_paths_with_a_common_suffix_get_distinct_names():
    sweep = "{anchor.pull.weight: [0.1, 1], anchor.repel.weight: [1, 2], anchor.pull.cap: [0.8, 1]}"
    condition = next(iter(load_experiment(f"{{conditions: {{a: {{sweep: {sweep}}}}}}}").conditions.values()))
    assert condition.name == "a-pull.weight-0.1-repel.weight-1-cap-0.8"
    assert condition.method == "a, pull.weight 0.1, repel.weight 1, cap 0.8"


def test_a_file_is_yaml_1_2_and_may_have_a_byte_order_mark_and_crlf():
    text = (
        "\ufeffexperiments:\r\n  mine:\r\n    conditions:\r\n      no:\r\n        training: "
        "{rate: 1e-3, steps: 2e3}\r\n"
    )
    training = load_experiment(text.encode()).conditions["no"].recipe.training
    assert (training.rate, training.steps) == (0.001, 2000)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("{anchor: {pull: {capp: 1}}}", "a.anchor.pull.capp: unknown setting 'capp'. Did you mean 'cap'?"),
        ("{trainig: {}}", "a.trainig: unknown setting 'trainig'. Did you mean 'training'?"),
        ("{task: {levels: 3, levels: 4}}", "a.task.levels: duplicate key"),
        ("{task: {ops: [mix, diference]}}", "a.task.ops: unknown op 'diference'. Did you mean 'difference'?"),
        ("{task: {ops: [mix, darken]}}", "a.task.concept: 'difference' is not in task.ops"),
        ("{task: {op_noise: 0.99}}", "a.task: op_noise (0.99) and cube_noise (0.02) sum past 1"),
        ("{task: {examples: 16}}", "a: task.examples: a line with 16 examples has 102 tokens"),
        ("{task: {levels: 9}}", "a.task.levels: should be less than or equal to 8"),
        ("{task: {contexts: 1e9}}", "a.task.contexts: should be less than or equal to 5000000"),
        ("{training: {optimiser: moun}}", "a.training.optimiser: unknown value 'moun'. Did you mean 'muon'?"),
        ("{training: {rate: .nan}}", "a.training.rate: should be a finite number"),
        ("{training: {rate: true}}", "a.training.rate: expected a number"),
        (
            "{anchor: {pull: {slices: midle}}}",
            "a.anchor.pull.slices: unknown slice set 'midle'. Did you mean 'middle'?",
        ),
        ("{anchor: {repel: {slices: [9]}}}", "a: anchor.repel.slices: a model of 3 blocks has slices 0 to 3"),
        ("{anchor: {pull: {slice_tau: {0: .inf, 1: 1}}}}", "a.anchor.pull.slice_tau: keyframes cannot join inf"),
        ("{training: {length: 1e308}}", "a.training.length: should be less than or equal to 2000000"),
        ("{training: {steps: 1e308}}", "a.training.steps: "),
        ("{training: {coarse: {share: 0.5}}}", "a.training.coarse.levels: this setting is required"),
        ("{anchor: null, sweep: {anchor.pull.cap: [0.8, 1]}}", "a.sweep.anchor.pull.cap: this condition has no anchor"),
        ("{like: a}", "a.like: a cycle of `like`: a -> a"),
        ("{like: aa}", "a.like: unknown condition 'aa'. Did you mean 'a'?"),
        ("{seeds: [1, 1]}", "a.seeds: 1 is listed twice"),
        ("{seeds: 0..99999999999}", "a.seeds: the range 0..99999999999 must run upwards and hold at most 2000"),
        ("{seeds: 1..1500, sweep: {training.length: [1, 2]}}", "a: the experiment passes the limit of 2000 runs"),
        ("{sweep: {training.rate: 0.1}}", "a.sweep.training.rate: give a list"),
        ("{sweep: {training.rat: [1, 2]}}", "a.training.rat: unknown setting 'rat'. Did you mean 'rate'?"),
    ],
)
def test_a_bad_condition_is_named_by_its_path(condition, message):
    with pytest.raises(ScaError, match=re.escape(f"experiments.mine.conditions.{message}")):
        load_experiment(f"{{conditions: {{a: {condition}}}}}")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("sections: [landng]", "sections: unknown section 'landng'. Did you mean 'landing'?"),
        ("sections: [{edit: {conditions: b}}]", "sections.edit: unknown condition 'b'"),
        ("sections: [{design: {seeds: 1}}]", "sections.design.seeds: this section has no use for `seeds`"),
        ("sections: [{edit: {baseline: a}}]", "sections.edit.baseline: this section has no use for `baseline`"),
        ("sections: [{edit: {seeds: 9}}]", "sections.edit.seeds: 'a' has none of these seeds"),
        ("recipe: {anchor: null}, sweep: {anchor.matched: [true, false]}", "sweep.anchor.matched: every condition"),
        ("reference: b", "reference: unknown condition 'b'"),
        ("edits: {e: {doses: [3]}}", "edits.e.doses.0: should be less than or equal to 2"),
        ("edits: {e: {roles: querry}}", "edits.e.roles: unknown role 'querry'"),
        ("gates: {spil: 0.1}", "gates.spil: unknown setting 'spil'. Did you mean 'spill'?"),
    ],
)
def test_a_bad_experiment_is_named_by_its_path(extra, message):
    with pytest.raises(ScaError, match=re.escape(f"experiments.mine.{message}")):
        load_experiment(f"{{conditions: {{a: {{}}}}, {extra}}}")


@given(st.text(alphabet="a1./\\<>&\"' $=-\n", max_size=5))
def test_a_valid_name_is_one_path_component(name):
    try:
        check_name(name)
    except ValueError:
        assert not name.isalnum()
    else:
        assert Path("results", name).resolve().parent == Path("results").resolve()
        assert not set(name) & set("<>&\"' $=\n\\")


@pytest.mark.parametrize("name", ["007", "1e-3", "1.10", "0x1f", "1_000", "true", "2027-01-02", "nan"])
def test_names_and_titles_are_text_as_typed(name):
    actual = load_experiment(f"""{{title: {name}, reference: {name}, edits: {{{name}: {{}}}},
        conditions: {{{name}: {{anchor: null}}, 7: {{like: {name}}}, '0.001': {{}}}},
        sections: [{{caps: {{label: {name}, baseline: {name}, conditions: [{name}]}}}}]}}""")
    (section,) = actual.sections
    assert list(actual.conditions) == [name, "7", "0.001"]
    assert {actual.title, actual.reference, section.label, section.baseline, *section.conditions} == {name}
    assert list(actual.edits) == ["main", name]


@pytest.mark.parametrize("name", ["contrl", "Control", "controls", "ctrl"])
def test_a_misspelt_control_is_refused(name):
    with pytest.raises(ScaError, match=f"conditions.{name}: no condition is called 'control'"):
        load_experiment(f"{{conditions: {{{name}: {{anchor: null}}, a: {{}}}}}}")
    assert load_experiment(f"{{reference: null, conditions: {{{name}: {{anchor: null}}}}}}").reference is None


@pytest.mark.parametrize(
    ("written", "seed_counts"),
    [
        ({"conditions": {"a": {}}}, {"a": 3}),
        ({"conditions": {"control": {"anchor": None}, "a": {}}}, {"control": 3, "a": 3}),
        ({"seeds": [1]}, {"control": 1, "hinge": 1, "edit-aware": 1}),
        ({"conditions": {"hinge": {"seeds": [1]}}}, {"control": 3, "hinge": 1, "edit-aware": 3}),
        ({"amend": True, "conditions": {"a": {}}}, {"control": 3, "hinge": 3, "edit-aware": 3, "a": 3}),
        ({"amend": False, "conditions": {"hinge": {}}}, {"hinge": 3}),
    ],
)
def test_a_later_layer_amends_or_replaces_an_experiment(written, seed_counts):
    actual = load_config(experiments={"demo": written}).get_experiment("demo")
    assert {name: len(condition.seeds) for name, condition in actual.conditions.items()} == seed_counts


def test_a_subset_of_an_experiments_conditions_is_refused_as_ambiguous():
    with pytest.raises(ScaError, match="experiments.demo: .* Add `amend: true`"):
        load_config(experiments={"demo": {"conditions": {"hinge": {"training": {"length": 2}}}}})


def test_a_top_level_setting_overrides_the_shipped_scales():
    Path("config.yaml").write_text("""
        recipe: {training: {steps: 100}}
        scales: {smoke: {training: {steps: 7}}}
        erasure: {default: {fit: 33}}""")
    actual = {scale: load_config(scale=scale).get_experiment("demo") for scale in ("smoke", "quick", "fast", "paper")}
    assert [e.recipe.training.steps for e in actual.values()] == [7, 100, 100, 100]
    assert (actual["quick"].recipe.training.windows, actual["smoke"].erasure.fit) == (12, 33)
    with pytest.raises(ScaError, match="erasure.smok: unknown scale 'smok'. Did you mean 'smoke'?"):
        load_config(erasure={"smok": {}})


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("scale:~smoke", 1),
        ("scale:~smoke\ngates: {}", 1),
        ("experiments:\n~~mine:\n~~~~conditions: {a: {}}", 2),
        ("experiments:\n  mine:\n    conditions: {a:~{}}", 3),
        ("experiments:\n  mine:\n    conditions:\n      a: {anchor:~null}", 4),
    ],
)
def test_a_no_break_space_in_place_of_a_space_is_named(text, line):
    with pytest.raises(ScaError, match=f"Line {line} has a no-break space"):
        load_experiment(text.replace("~", "\N{NO-BREAK SPACE}").encode())


def test_a_title_may_have_a_no_break_space():
    assert load_experiment("{title: 2\N{NO-BREAK SPACE}ops, conditions: {a: {}}}").title == "2\N{NO-BREAK SPACE}ops"
