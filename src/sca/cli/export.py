"""`sca export`: one experiment's config, its user's files and its stored results, as a bundle for `sca import`."""

import hashlib
import io
import json
import os
import platform
import re
import tarfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from sca import DISTRIBUTION
from sca.cache.inventory import list_items
from sca.cache.plugin_code import list_plugin_files
from sca.cache.store import hash_file, verify_entry, write_atomically
from sca.settings.config import parse_config
from sca.settings.errors import ScaError
from sca.settings.experiment import Experiment
from sca.settings.files import RawSettings, merge_settings
from sca.settings.layers import LOCATIONS_KEY, read_layers
from sca.workflow.importer import import_unknown_runs
from sca.workflow.job_keys import JobKeys, Project

FORMAT = 1
MANIFEST_NAME = "bundle.json"
# With `keep_stored_runs`, another version of sca trains nothing again.
PORTABLE_SETTINGS = {"device": "cpu", "stack_size": None, "store": ".store", "keep_stored_runs": True}
PATH_SETTINGS = ("plugins", "data_file", "pretrained")  # and every setting of the task or the model that is a `Path`


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, of sca, and of the libraries that sca always requires."""
    names = [re.split("[<>=]", line)[0] for line in requires(DISTRIBUTION) or () if ";" not in line]
    return {"python": platform.python_version()} | {name: version(name) for name in (DISTRIBUTION, *names)}


def _pin_revisions(written: RawSettings, experiment: Experiment) -> RawSettings:
    """Return `written` with the commit of each hub model, since a later commit would give its runs other keys."""
    commits = {(c.family, getattr(c.recipe.model, "commit", None)) for c in experiment.conditions.values()}
    commit_by_family = dict(commits)
    if not any(commit_by_family.values()) or len(commits) > len(commit_by_family):  # if a sweep has several
        return written
    conditions = {
        name: merge_settings(settings, {"model": {"revision": commit_by_family[str(name)]}})
        for name, settings in written["conditions"].items()
    }
    recipe = {"model": {"revision": experiment.recipe.model.commit}}
    return dict(merge_settings(written | {"conditions": conditions}, {"recipe": recipe}))


def _select_settings(raw: RawSettings, keys: JobKeys) -> RawSettings:
    """Return the merged layers `raw` with only the experiment of `keys`, and those whose conditions it reuses."""
    names = [keys.experiment.name]
    for name in names:  # which grows
        likes = [condition.get("like") for condition in raw["experiments"][name]["conditions"].values() if condition]
        names += sorted({str(like).partition("/")[0] for like in likes if "/" in str(like)} - set(names))
    experiments = {name: raw["experiments"][name] | {"amend": False} for name in names}
    # A top-level entry of `figures` may name the conditions of experiments that are left out.
    figures = {name: figure.model_dump(mode="json") for name, figure in keys.experiment.figures.items()}
    experiments[keys.experiment.name]["figures"] = figures
    experiments[keys.experiment.name] = _pin_revisions(experiments[keys.experiment.name], keys.experiment)
    settings = {key: value for key, value in raw.items() if key not in (LOCATIONS_KEY, "metrics_logger")}
    return settings | PORTABLE_SETTINGS | {"figures": {}, "experiments": experiments}


def _make_absolute(path: Path | str) -> Path:
    """Unlike `resolve`, this keeps the name of a symbolic link."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _relocate_paths(value: Any, path_settings: set[str], relocate: Callable[[str], Any], is_path: bool = False) -> Any:
    """Return the settings `value`, with `relocate` applied to each string under a key in `path_settings`."""
    if isinstance(value, dict):
        return {
            key: _relocate_paths(item, path_settings, relocate, str(key).rpartition(".")[2] in path_settings)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_relocate_paths(item, path_settings, relocate, is_path) for item in value]
    return relocate(value) if is_path and isinstance(value, str) else value


def _collect_user_files(settings: RawSettings, keys: JobKeys) -> tuple[RawSettings, dict[str, Path]]:
    """Return `settings` with the bundle's paths, and the user's files by their names in the bundle."""
    recipes = [keys.experiment.recipe, *(condition.recipe for condition in keys.experiment.conditions.values())]
    fields = [field for recipe in recipes for field in (*recipe.task, *recipe.model) if isinstance(field[1], Path)]
    inputs = [path for recipe in recipes for path in recipe.input_paths] + [path for _, path in fields]
    files = {path for path in map(_make_absolute, (*inputs, *list_plugin_files())) if path.is_file()}
    path_settings = {*PATH_SETTINGS, *dict(fields)}
    written: list[str] = []
    _relocate_paths(settings, path_settings, written.append)
    paths = {text: _make_absolute(text) for text in written}
    paths |= {text: Path(text).resolve() for text in settings["plugins"]}  # as they are loaded
    # A hub name stays as it is, and so does a path that this experiment does not read.
    paths = {text: path for text, path in paths.items() if any(file.is_relative_to(path) for file in files)}
    outside = [path.parent for path in (*files, *paths.values()) if not path.is_relative_to(Path.cwd())]

    def get_name(path: Path) -> str:
        if path.is_relative_to(Path.cwd()):
            return path.relative_to(Path.cwd()).as_posix()
        return f"external/{path.relative_to(os.path.commonpath(outside)).as_posix()}"

    names = {text: get_name(path) for text, path in paths.items()}
    settings = _relocate_paths(settings, path_settings, lambda text: names.get(text, text))
    return settings, {get_name(path): path for path in sorted(files)}


def _list_store_files(keys: JobKeys, has_measurements: bool) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each file of the experiment's stored runs and measurements. Corpora are redrawn."""
    import_unknown_runs(keys.store)
    run_ids = keys.list_runs()
    if missing := [run_id for run_id in run_ids if not keys.get_stored_hashes(run_id)]:
        raise ScaError(
            f"{len(missing)} of the {len(run_ids)} runs of {keys.experiment.name} are not stored at the scale "
            f"{keys.config.scale}, such as {missing[0].condition}/{missing[0].seed}. Build its report first, or give "
            "the --scale and --configfile that it was built with."
        )
    used_keys = keys.list_store_keys()
    for item in list_items(keys.store):
        is_measurement = item.kind not in ("train", "corpus", "replaced", "resume", "scratch")
        is_selected = item.kind == "train" or (is_measurement and has_measurements)
        if is_selected and used_keys & {item.key, item.key.partition("-")[0]} and verify_entry(item.path):
            yield from ((f".store/{item.kind}/{item.key}/{path.name}", path) for path in item.list_files())


def _dump_yaml(settings: RawSettings) -> bytes:
    yaml = YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False  # the order of conditions decides rows and colours
    stream = io.BytesIO()
    yaml.dump(settings, stream)
    return stream.getvalue()


def run_command(arguments: Namespace) -> None:
    raw = read_layers(arguments.configfile, {"scale": arguments.scale} if arguments.scale else {})
    keys = Project(parse_config(raw))[arguments.experiment]
    settings, user_files = _collect_user_files(_select_settings(raw, keys), keys)
    if reserved := [name for name in user_files if name in ("config.yaml", MANIFEST_NAME) or is_reserved_name(name)]:
        raise ScaError(f"{reserved[0]}: a plugin or a setting uses this file, but a bundle reserves its name.")
    files = user_files | dict(_list_store_files(keys, has_measurements=not arguments.runs_only))
    config = _dump_yaml(settings)
    hashes = {"config.yaml": hashlib.sha256(config).hexdigest()} | {name: hash_file(files[name]) for name in files}
    manifest = {"format": FORMAT, "experiment": arguments.experiment, "versions": get_library_versions()}
    generated = {MANIFEST_NAME: json.dumps(manifest | {"files": hashes}, indent=1).encode(), "config.yaml": config}
    with write_atomically(arguments.bundle) as partial_path, tarfile.open(partial_path, "w:gz", compresslevel=1) as tar:
        for name in (*generated, *files):
            with io.BytesIO(generated[name]) if name in generated else files[name].open("rb") as file:
                member = tarfile.TarInfo(name)  # with no owner or time, which could identify an anonymous author
                member.size = file.seek(0, os.SEEK_END)
                file.seek(0)
                tar.addfile(member, file)
    size = arguments.bundle.stat().st_size / 1e6
    print(f"Wrote {arguments.bundle}: {len(keys.list_runs())} runs, {size:.1f} MB.")
    if user_files:
        print(f"It holds these files of yours: {', '.join(user_files)}.")


def is_reserved_name(name: str) -> bool:
    """Return whether Snakemake would load the file `name` unasked. `sca import` writes those from its own package."""
    return name.partition("/")[0].lower() in ("snakefile", "profiles", "workflow", ".snakemake")
