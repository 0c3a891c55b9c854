import itertools
from unittest.mock import Mock

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sca
from sca.tasks.cores import CORE_COUNT_PROVIDER
from sca.workflow import devices
from sca.workflow.schedule import partition_runs


@given(st.lists(st.integers(0, 200), unique=True), st.integers(1, 9))
def test_every_run_is_in_one_stack_of_its_own_shape(runs, size):
    stacks = partition_runs(runs, lambda run: run % 3, size)
    assert sorted(run for stack in stacks for run in stack) == sorted(runs)
    assert all(len(stack) <= size and len({run % 3 for run in stack}) == 1 for stack in stacks)


def test_each_stack_gets_a_gpu_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "require_gpu", lambda: None)
    monkeypatch.setattr(devices, "list_gpus", lambda: ["first", "second"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with devices.acquire_device("cuda") as first, devices.acquire_device("cuda") as second:
        assert (first, second) == ("cuda:0", "cuda:1")
    with devices.acquire_device("cuda") as reacquired:
        assert reacquired == "cuda:0"


def test_a_job_uses_the_cores_that_no_other_needs(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(devices, "cpu_count", lambda: 8)
    monkeypatch.setattr(devices, "time", Mock(monotonic=itertools.count().__next__))  # a second passes at each call
    with devices.acquire_device("cpu"):
        get_core_count = CORE_COUNT_PROVIDER.get()
        assert get_core_count() == 8
        with devices.acquire_device("cpu", core_count=4):
            assert (get_core_count(), CORE_COUNT_PROVIDER.get()()) == (4, 2)
        assert get_core_count() == 8


def test_on_a_shared_machine_the_least_loaded_gpu_is_acquired(monkeypatch, tmp_path, caplog):
    loads = {"GPU-a": (97, 100), "GPU-b": (0, 500), "GPU-c": (2, 1)}  # utilization in percent, and used memory
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", loads.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda load: pynvml.c_nvmlUtilization_t(gpu=load[0]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda load: pynvml.c_nvmlMemory_t(total=800, used=load[1]))
    monkeypatch.setattr(devices, "require_gpu", lambda: None)
    monkeypatch.setattr(devices, "list_gpus", lambda: ["a", "b", "c"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with devices.acquire_device("cuda") as first, devices.acquire_device("cuda") as second:
        assert (first, second, caplog.text) == ("cuda:2", "cuda:1", "")
        with devices.acquire_device("cuda") as last:
            assert last == "cuda:0" and "busy with other work" in caplog.text


def test_a_driver_that_counts_gpus_but_cannot_start_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "init", Mock(side_effect=RuntimeError("The NVIDIA driver on your system is too old."))
    )
    with pytest.raises(sca.ScaError, match="driver on your system is too old.*device=cpu scale=fast"):
        devices.require_gpu()
