"""Selecting between the GPU kernels and the reference backend, on mock GPUs."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import CPU, TINY, build_target, create_smoke_run

from sca.cache.keys import Key
from sca.cache.store import Store
from sca.settings.config import load_config
from sca.tasks.colour import task as colour_task
from sca.tasks.colour.model.backends import toolchain
from sca.tasks.colour.model.backends.toolchain import Ptxas
from sca.tasks.colour.training import check, fallback, gpu_dispatch, launch
from sca.tasks.colour.training.provenance import get_provenance
from sca.tasks.colour.training.resources import estimate_reference_gpu_memory
from sca.workflow.job_keys import Project
from sca.workflow.trainer import TrainingRequest, train_into_store

get_ptxas = pytest.importorskip("triton.backends.nvidia.compiler").get_ptxas
GPU = torch.device("cuda:0")
SMALL = {"width": 32, "blocks": 1, "head_width": 16, "mlp_width": 64}


@pytest.fixture
def mock_gpu(monkeypatch):
    def configure_gpu(capability=(9, 0), driver=(13, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(toolchain, "get_driver_version", lambda: driver)

    for variable in (toolchain.PTXAS_VARIABLE, toolchain.BLACKWELL_VARIABLE):
        monkeypatch.setenv(variable, "")  # so that whatever a test sets it to is undone
        monkeypatch.delenv(variable)
    monkeypatch.setattr(gpu_dispatch, "CHECK_RESULTS", {})
    configure_gpu()
    return configure_gpu


@pytest.mark.parametrize(
    ("capability", "driver", "releases", "expected"),
    [
        ((9, 0), (13, 0), [(12, 8), (13, 1)], (13, 1)),
        ((9, 0), (12, 9), [(12, 8), (13, 1)], None),
        ((9, 0), (12, 4), [(12, 6), (12, 8), (13, 1)], (12, 6)),
        ((8, 0), (12, 4), [(12, 8), (13, 1)], (12, 8)),
        ((8, 9), (11, 8), [(11, 8), (12, 8)], None),
        ((10, 0), (12, 8), [(12, 4), (12, 8), (13, 1)], (12, 8)),
    ],
)
def test_the_ptxas_suits_the_gpu_and_the_driver(capability, driver, releases, expected):
    selected = toolchain.select_ptxas([Ptxas(release, "") for release in releases], capability, driver)
    assert (selected and selected.release) == expected


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0)])
@pytest.mark.parametrize("driver", [(12, 8), (13, 0)])
def test_tritons_own_lookup_gives_a_ptxas_that_the_driver_can_run(mock_gpu, monkeypatch, capability, driver):
    mock_gpu(capability, driver)
    assert toolchain.configure_toolchain(GPU) is None
    assert get_ptxas(10 * capability[0] + capability[1]).version.startswith(f"{driver[0]}.")


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_tritons_own_lookup_gives_the_users_ptxas(mock_gpu, monkeypatch, tmp_path, capability):
    mock_gpu(capability)
    user_ptxas = tmp_path / "my-ptxas"
    monkeypatch.setenv(toolchain.PTXAS_VARIABLE, str(user_ptxas))
    assert toolchain.configure_toolchain(GPU) == f"TRITON_PTXAS_PATH is '{user_ptxas}', which is not a ptxas"
    user_ptxas = user_ptxas.with_name("ptxas")  # Triton caches a failed lookup by its path
    user_ptxas.symlink_to(min(toolchain.list_ptxas()).path)
    monkeypatch.setenv(toolchain.PTXAS_VARIABLE, str(user_ptxas))
    assert toolchain.configure_toolchain(GPU) is None
    assert get_ptxas(10 * capability[0] + capability[1]).path == str(user_ptxas)


def test_a_checkpoint_records_the_selected_ptxas(mock_gpu):
    assert toolchain.configure_toolchain(GPU) is None
    versions = get_provenance(["triton"], CPU)["versions"]
    assert (versions["cuda-driver"], versions["ptxas"][:3]) == ("13.0", "13.")


def uses_reference_backend(monkeypatch, program="pass", **settings):
    monkeypatch.setattr(gpu_dispatch, "CHECK_COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(launch, "BatchedTrainer", lambda runs, corpora, sublayers, device: sublayers)
    return launch.build_trainer([create_smoke_run(model=SMALL | settings)], {}, GPU).name == "plain"


def test_a_gpu_or_machine_that_cannot_run_the_kernels_logs_the_reason(mock_gpu, monkeypatch, caplog):
    assert uses_reference_backend(monkeypatch, width=48) and "need a width of 32 or 64" in caplog.text
    mock_gpu((7, 5))
    assert uses_reference_backend(monkeypatch) and "need compute capability 8.0, and this GPU has 7.5" in caplog.text
    mock_gpu((9, 0), (12, 8))
    monkeypatch.setattr(toolchain, "list_ptxas", lambda: [Ptxas((12, 8), ""), Ptxas((13, 1), "")])
    assert (
        uses_reference_backend(monkeypatch)
        and "12.8 miscompiles the attention kernel for this GPU; 13.1 needs" in caplog.text
    )
    monkeypatch.setenv("CC", "no-such-compiler")
    assert uses_reference_backend(monkeypatch) and "Triton needs a C compiler" in caplog.text


FAILS_IN_A_WRAPPER = """
import torch, sca.tasks.colour.training.check as check
def fail(*arguments):
    try:
        raise OSError("no libcuda.so\\nsecond line")
    except OSError as error:
        raise RuntimeError("backend raised\\n\\nSet TORCHDYNAMO_VERBOSE=1 for more") from error
check.check_gpu_gradients, torch.cuda.set_device = fail, lambda device: None
check.main()
"""


@pytest.mark.parametrize(
    ("program", "cause", "logged"),
    [
        (FAILS_IN_A_WRAPPER, "OSError: no libcuda.so", "TORCHDYNAMO_VERBOSE"),
        ("import os; os.write(2, b'last words'); os.abort()", "it crashed: Aborted", "last words"),
    ],
    ids=["error", "crash"],
)
def test_a_failed_check_shows_its_cause_and_keeps_its_log(mock_gpu, monkeypatch, caplog, program, cause, logged):
    assert uses_reference_backend(monkeypatch, program)
    assert f"failed their start-up check ({cause})" in caplog.text
    assert logged in Path(re.search(r"its whole log is (\S+)\.$", caplog.text, re.M)[1]).read_text()


def test_the_cause_of_a_real_error_of_torch_compile():
    def backend(graph, inputs):
        raise FileNotFoundError("no gcc")

    with pytest.raises(Exception, match="TORCHDYNAMO_VERBOSE") as raised:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert check.describe_root_cause(raised.value) == "FileNotFoundError: no gcc"


@pytest.mark.parametrize(
    ("fallback_reason", "runs_that_fit", "stack_count"), [(None, 1, 1), ("why", 50, 1), ("why", 15, 3), ("why", 0, 44)]
)
def test_the_reference_backends_stacks_fit_the_gpu(monkeypatch, caplog, fallback_reason, runs_that_fit, stack_count):
    runs = [c.create_run(seed) for c, seed in load_config(scale="paper").get_experiment("ex2.2.22").runs]
    per_run, per_corpus = estimate_reference_gpu_memory(runs[0].recipe)
    free_bytes = ((runs_that_fit + 0.5) * per_run + 2 * per_corpus) / fallback.USABLE_MEMORY_FRACTION
    monkeypatch.setattr(fallback, "get_gpu_fallback_reason", lambda runs, device: fallback_reason)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes))
    assert fallback.count_stacks(runs, GPU) == stack_count
    assert ("ten times as long" in caplog.text, "stacks in turn" in caplog.text) == (
        bool(fallback_reason),
        stack_count > 1,
    )


def test_a_stack_that_is_split_trains_every_run_to_the_same_weights(monkeypatch):
    corpus_path = build_target(Project(load_config(**TINY))["tiny"], "data/base/corpus.npz")
    requests = [
        TrainingRequest(create_smoke_run(seed), Key(str(seed), "0"), "run", corpus_path, None) for seed in (1, 2)
    ]
    checkpoint_hashes = []
    for stack_count in (1, 2):
        monkeypatch.setattr(colour_task, "count_stacks", mock.Mock(return_value=stack_count))
        store = Store(Path(f"store-{stack_count}"))
        train_into_store(store, requests, "cpu", 1, lambda key, fraction: None)
        checkpoint_hashes.append(
            [store.get_hashes("train", request.key)["checkpoint.safetensors"] for request in requests]
        )
    assert checkpoint_hashes[0] == checkpoint_hashes[1]


@pytest.mark.parametrize("failure", [None, RuntimeError("no gcc")])
def test_a_graph_that_fails_its_check_falls_back_to_the_kernels_alone(monkeypatch, caplog, failure):
    graph_trainer = mock.Mock(**{"matches_eager_steps.return_value": False})
    monkeypatch.setattr(gpu_dispatch, "CudaGraphTrainer", mock.Mock(return_value=graph_trainer, side_effect=failure))
    monkeypatch.setattr(launch, "get_gpu_backend", lambda runs, device: SimpleNamespace(name="triton"))
    monkeypatch.setattr(launch, "BatchedTrainer", lambda runs, corpora, sublayers, device: sublayers)
    monkeypatch.setattr(gpu_dispatch, "BatchedTrainer", mock.Mock())
    assert launch.build_trainer([create_smoke_run(model=SMALL)], {}, GPU).name == "triton"
    cause = "RuntimeError: no gcc" if failure else "its steps differ from eager ones"
    assert f"without a CUDA graph, which is slower: {cause}" in caplog.text
