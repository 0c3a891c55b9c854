"""Watching a run: TensorBoard, and the `callback` of `sca.train`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import build_target, get_run_key
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sca
from sca.settings.config import load_config
from sca.workflow import trainer
from sca.workflow.job_keys import Project

TRAJECTORY = "runs/hinge/700/trajectory.csv"


def read_curve(tag):
    accumulator = EventAccumulator("results/demo/tensorboard/hinge/700", purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in accumulator.Scalars(tag)]


def test_curves_arrive_during_training_and_resume_without_a_gap(monkeypatch):
    plain = Project(load_config(scale="smoke", store="plain"))["demo"]
    logged = Project(load_config(scale="smoke", metrics_logger="tensorboard"))["demo"]
    assert get_run_key(plain, "hinge", 700) == get_run_key(logged, "hinge", 700)
    expected_path = build_target(plain, TRAJECTORY)
    expected = pd.read_csv(expected_path)
    expected_bytes = expected_path.with_name("checkpoint.safetensors").read_bytes()
    shutil.rmtree("results")
    on_step = trainer._StackMonitor.on_step

    def interrupt_halfway(monitor, loop, get_resume_states):
        monitor.save_interval_seconds = -1
        on_step(monitor, loop, get_resume_states)
        if loop.step == 20:
            assert [step for step, _ in read_curve("loss")] == [5, 10, 15, 20]
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer._StackMonitor, "on_step", interrupt_halfway)
        build_target(logged, TRAJECTORY)
    for _ in ("resumed", "copied from the store"):
        assert build_target(logged, TRAJECTORY).with_name("checkpoint.safetensors").read_bytes() == expected_bytes
        for tag in ("loss", "eem"):
            steps, values = zip(*read_curve(tag), strict=True)
            assert list(steps) == list(expected["step"])
            assert list(values) == pytest.approx(list(expected[tag]))
        shutil.rmtree(Path("results"))


def test_the_callback_gets_each_record_once():
    records = []
    model = sca.train(sca.recipe("smoke"), 1, callback=records.append)
    pd.testing.assert_frame_equal(pd.DataFrame(records), model.trajectory)
