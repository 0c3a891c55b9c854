"""What the commands that maintain a project share."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from sca.settings.config import Config, load_config, parse_config
from sca.settings.errors import ScaError
from sca.settings.files import PROJECT, path_exists, read_yaml
from sca.workflow.job_keys import JobKeys, Project


def require_project(config: Config) -> None:
    """Raise if the working directory is not a project."""
    if not any(path_exists(path.expanduser()) for path in (Path("Snakefile"), Path("config.yaml"), config.store)):
        raise ScaError(
            f"{Path.cwd()} is not a project: it has no Snakefile or config.yaml, and there is no store at "
            f"{config.store}. Go to your project's directory, or make one with `sca init`."
        )


def _resolve_at_every_scale(config: Config) -> list[JobKeys]:
    """An experiment need not fit every scale, and a shipped one need not fit the user's recipe at all.

    Any other that fits no scale has an error, so the entries that it uses cannot be known.
    """
    projects = [Project(config.copy_at_scale(scale)) for scale in dict.fromkeys([config.scale, *config.scales])]
    experiments = []
    errors_by_name: dict[str, ScaError] = {}
    for name in config.names:
        errors = []
        for project in projects:
            try:
                experiments.append(project[name])
            except ScaError as error:
                errors.append(error)
        if len(errors) == len(projects):
            errors_by_name[name] = errors[0]
    for name, first_error in errors_by_name.items():
        shipped = parse_config(read_yaml(PROJECT / "config.yaml"))
        if not experiments or shipped.experiments.get(name) != config.experiments[name]:
            raise first_error
        Project(shipped)[name]  # in a checkout, the error may be in the shipped file itself
    return experiments


def resolve_possible_experiments(config_paths: Sequence[Path]) -> Iterator[JobKeys]:
    """Yield each experiment at each scale, with no file, with each file alone, and with each over those before it.

    Use each result before the next: later plugins may replace its ops.
    """
    if not config_paths:
        yield from _resolve_at_every_scale(load_config())
        return
    combinations: list[Sequence[Path]] = [[], *([path] for path in config_paths)]
    combinations += [config_paths[:count] for count in range(2, len(config_paths) + 1)]
    errors_by_path: dict[Path, ScaError] = {}
    valid_paths: set[Path] = set()
    for combination in combinations:
        try:
            yield from _resolve_at_every_scale(load_config(*combination))
            valid_paths.update(combination)
        except ScaError as error:  # a file may be valid only over another, or only without it
            if combination:
                errors_by_path.setdefault(combination[-1], error)
    for path, first_error in errors_by_path.items():
        if path not in valid_paths:
            raise first_error


def confirm_deletion(is_confirmed: bool) -> bool:
    """Return whether the user agrees to delete what has been listed. `is_confirmed` is the option --yes."""
    if is_confirmed or (sys.stdin.isatty() and input("Delete what is listed above? [y/N] ").lower() == "y"):
        return True
    print("Nothing was deleted. Add --yes to delete them.")
    return False
