"""Refusing Snakemake options and profiles with which a call would give a wrong answer."""

import os
import re
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sca.settings.errors import ScaError
from sca.settings.files import PROJECT, path_exists, read_yaml
from sca.workflow.profiles import requests_gpu

# As `sca init` of 0.3.0 and earlier wrote it. The comment tells it from a user's own choice of triggers.
OLD_TRIGGERS_LINE = "rerun-triggers: [mtime, params] # the key in `params` covers the code and the inputs"


def check_default_profile(snakefile: Path, project_directories: Iterable[Path]) -> None:
    """Raise if a project's default profile has the old line, and its `snakefile` may have rules of the user's own."""
    directives = re.findall(r"\b(?:output|include|snakefile)\s*:", snakefile.read_text(encoding="utf-8"))
    if len(directives) <= 1:  # the one that includes sca
        return
    for directory in project_directories:
        path = directory / "profiles/default/config.yaml"
        lines = path.read_text(encoding="utf-8").splitlines() if path_exists(path) else []
        if OLD_TRIGGERS_LINE in lines:
            raise ScaError(
                f"{path}: delete line {lines.index(OLD_TRIGGERS_LINE) + 1}, which sets `rerun-triggers`. It is from an "
                "earlier sca, and keeps your own rules from rerunning when their code or inputs change."
            )


def check_arguments(arguments: Sequence[str]) -> None:
    """Raise for `--list-changes params`, whose list would retrain every run if it were passed to `--forcerun`."""
    if re.search(r"(^| )(--(list-changes|lc)[ =]params|--list-params-changes|--lp)( |$)", " ".join(arguments)):
        raise ScaError(
            "--list-changes params: Snakemake 9.27 lists every output, whether or not its params have changed. "
            "Use --dry-run to see what would be rebuilt, or `sca results` to list stale files."
        )


def check_no_gpu_profile(arguments: Sequence[str], project_directory: Path, stack_overrides: Mapping[str, Any]) -> None:
    """For a call that has not run `use_gpu`: raise if its profile is for GPUs, since it would train on the CPU."""
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument(
        "--profile", "--workflow-profile", action="append", default=[os.getenv("SNAKEMAKE_PROFILE", "")]
    )
    parser.add_argument("--set-resources", nargs="*")
    options, _ = parser.parse_known_args(arguments)
    # A profile in one of Snakemake's own directories shows only in the resources.
    has_old_profile = options.set_resources is None and requests_gpu(stack_overrides)
    for name in filter(None, options.profile):
        path = project_directory / name
        path = path / "config.yaml" if path.is_dir() else path
        profile = read_yaml(path) if path.is_file() else {}
        if profile.get("snakefile") == "gpu.smk":
            raise ScaError(f"--snakefile replaces the gpu.smk of {name}, which selects the GPU. Include yours there.")
        resources = profile.get("set-resources")
        has_old_profile |= isinstance(resources, dict) and requests_gpu(resources.get("stack") or {})
    if has_old_profile:
        raise ScaError(
            "the profile gives `stack` a GPU under `set-resources`, which no longer selects `device: cuda`. Replace "
            f"it with a copy from {(PROJECT / 'profiles').resolve()}, and move your GPU resources to its gpu.smk."
        )


def check_metrics_logger(name: str | None) -> None:
    """Raise if the library of the `metrics_logger` called `name` is missing, before any job starts."""
    if name and not find_spec(name):
        raise ScaError(f"metrics_logger: {name} is not installed. Run `pip install {name}`.")
