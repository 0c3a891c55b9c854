"""`sca doctor` and `sca --version`."""

import re
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support import ROOT

from sca.cache.store import Store
from sca.cli import doctor
from sca.cli.main import main
from sca.settings.files import read_yaml
from sca.tasks.colour.model.backends import toolchain


def parse_lines(capsys):
    return {
        (subject, status): text
        for status, subject, text in re.findall(r"^(\w+) +(\w+) +(.*)$", capsys.readouterr().out, re.M)
    }


def test_on_a_cpu_it_checks_the_kernels_and_locks_and_times_each_scale(capsys):
    main(["doctor", "--device", "cpu"])
    lines = parse_lines(capsys)
    assert list(lines) == [
        (name, "ok") for name in ("versions", "imports", "store", "device", "kernels", "quick", "fast", "paper")
    ]
    assert all(re.match(r"[\d.]+ ms a step .* ex2.2.22 trains in about", lines[scale, "ok"]) for scale in doctor.SCALES)
    assert not list(Path(".store/locks").iterdir())


def test_a_library_that_only_a_later_stage_imports_is_checked():
    Path("sklearn.py").write_text("raise AttributeError('no torch.jit.script')")
    program = "from sca.cli import doctor; print(doctor._check_imports())"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "cannot be imported: AttributeError: no torch.jit.script" in output and "is_ok=False" in output


def test_locks_that_keep_no_one_out_are_found(monkeypatch):
    monkeypatch.setattr(Store, "create_lock", lambda store, name: FileLock("only-on-this-node"))
    assert doctor._check_locks(Store(Path("store")))[1:] == ("a lock in store did not keep a second job out", False)


@pytest.mark.parametrize("obstacle", [None, "fused gradients differ"])
def test_on_a_stand_in_for_a_card(monkeypatch, capsys, obstacle):
    pytest.importorskip("triton")
    stand_ins = {
        "mem_get_info": (70e9, 80e9),
        "get_device_capability": (9, 0),
        "get_device_name": "H100",
        "set_device": None,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    monkeypatch.setenv(toolchain.BLACKWELL_VARIABLE, "")  # so that whatever the check sets it to is undone
    monkeypatch.delenv(toolchain.BLACKWELL_VARIABLE)
    monkeypatch.setattr(toolchain, "get_driver_version", lambda: (13, 0))
    monkeypatch.setattr(doctor, "acquire_device", lambda device: nullcontext("cuda:0"))
    monkeypatch.setattr(doctor, "get_gpu_fallback_reason", lambda runs, device: obstacle)
    monkeypatch.setattr(doctor, "_time_step", lambda runs, device, step_count: 0.0044)
    with pytest.raises(SystemExit, match="1 of these checks failed") if obstacle else nullcontext():
        main(["doctor", "--device", "cuda"])
    lines = parse_lines(capsys)
    assert lines["device", "ok"] == "H100, compute capability 9.0, 70 of 80 GB free"
    assert lines["compiler", "ok"].startswith("ptxas 13.")
    if obstacle:
        assert lines["kernels", "FAILED"] == obstacle
    else:
        assert lines["paper", "ok"] == "0.100 ms a run and step; ex2.2.22 trains in about 4 min"


def test_one_version_everywhere(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"sca {version}\n"
    assert read_yaml(ROOT / "CITATION.cff")["version"] == version
