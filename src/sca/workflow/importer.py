"""Importing trained runs from results/ into the store, so that results/ never holds the only copy of one."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sca.cache import layout, stamps
from sca.cache.keys import Key
from sca.cache.layout import CHECKPOINT_NAME, TRAJECTORY_NAME
from sca.cache.locks import acquire_lock
from sca.cache.store import Store, hash_file, hash_inputs, verify_entry
from sca.settings.errors import ScaError
from sca.settings.files import path_exists
from sca.tasks.protocol import load_any_checkpoint
lazy from sca.stages.train import save_trajectory
lazy from sca.tasks.checkpoint import BaseCheckpoint


def _load_checkpoint(path: Path) -> BaseCheckpoint | None:
    """Return None if the file is missing, damaged or not from a training run. Its checksum makes a stamp optional."""
    if not path_exists(path):
        return None
    path.open("rb").close()  # raises if it is unreadable, which `load` would report as damage
    try:
        checkpoint = load_any_checkpoint(path)
    except ScaError:
        if stamps.list_unmodified([path]):  # undamaged, so probably in a newer format
            raise
        return None
    return checkpoint if checkpoint.about.get("key") else None


def _is_stored(store: Store, key: Key, path: Path) -> bool:
    """Return whether the entry for `key`, or a replaced one, has the same bytes as the checkpoint at `path`."""
    directories = [store.root / "train" / str(key), *store.list_replaced(key)]
    return any(hash_file(path) in (verify_entry(directory) or {}).values() for directory in directories)


def _get_sources(store: Store, checkpoint: BaseCheckpoint) -> str | None:
    """Return the run's `made_from`, or None for a fork whose parent checkpoint is not stored."""
    parent = checkpoint.about.get("started_from")
    if not parent:
        return ""
    directory = store.find_entry("train", Key(*parent["key"].split("-")), None)
    for path in directory.glob("*.safetensors") if directory else ():
        if load_any_checkpoint(path, arrays=False).about == parent:
            return hash_inputs([path])
    return None


def _count_ancestors(about: dict[str, Any]) -> int:
    return 1 + _count_ancestors(about["started_from"]) if "started_from" in about else 0


def _import_run(store: Store, path: Path, checkpoint: BaseCheckpoint) -> None:
    key = Key(*checkpoint.about["key"].split("-"))
    trajectory_path = path.with_name(TRAJECTORY_NAME)
    has_trajectory = trajectory_path in stamps.list_unmodified([path, trajectory_path])
    sources = _get_sources(store, checkpoint)
    # Without its trajectory it cannot serve as an entry, and other results may depend on an existing entry.
    as_replaced = not (has_trajectory or checkpoint.records) or bool(store.find_entry("train", key, None))
    backends = checkpoint.about.get("backends", {})
    with store.write_entry("train", key, "unknown" if sources is None else sources, as_replaced, backends) as directory:
        shutil.copyfile(path, directory / CHECKPOINT_NAME)
        if load_any_checkpoint(directory / CHECKPOINT_NAME).about != checkpoint.about:
            raise ScaError(f"{path} changed while it was being copied to the store; run the command again.")
        if has_trajectory:
            shutil.copyfile(trajectory_path, directory / TRAJECTORY_NAME)
        elif checkpoint.records:
            save_trajectory(checkpoint, directory / TRAJECTORY_NAME)
        for step in checkpoint.run.recipe.training.snapshot_steps:
            snapshot_path = path.parent / f"step-{step}" / CHECKPOINT_NAME
            snapshot = _load_checkpoint(snapshot_path)
            if snapshot and snapshot.about["key"] == str(key):
                shutil.copyfile(snapshot_path, directory / f"step-{step}.safetensors")


def import_runs(store: Store, paths: Iterable[Path], wait: bool = True) -> None:
    """Store each valid run that the store lacks, given the path of its final checkpoint under results/."""
    checkpoints = {}
    for path in filter(path_exists, dict.fromkeys(paths)):
        stamped_key = stamps.read_key(path)
        if stamped_key and _is_stored(store, Key(*stamped_key.split("-")), path):
            continue  # without importing NumPy
        checkpoint = _load_checkpoint(path)
        if checkpoint is None:
            continue
        if checkpoint.about["diverged"] or checkpoint.about["step"] == checkpoint.run.recipe.training.total_steps:
            checkpoints[path] = checkpoint
    # Parents first, since a fork's entry records the hash of its parent's checkpoint.
    for path, checkpoint in sorted(checkpoints.items(), key=lambda item: _count_ancestors(item[1].about)):
        key = Key(*checkpoint.about["key"].split("-"))
        try:
            if not _is_stored(store, key, path):
                with acquire_lock(store.create_lock(key), wait, str(path)):
                    _import_run(store, path, checkpoint)
        except OSError as error:
            raise ScaError(
                f"store: {path} is the only copy of a trained run, and could not be copied to {store.root}: "
                f"{error.strerror}. Make the store writable, or move that run's directory."
            ) from None


def import_unknown_runs(store: Store) -> None:
    """Import the runs of every experiment whose keys have no entry. This hashes no file of a run that has one.

    A failure is ignored, since a read-only store is usable until a job would replace one of these runs.
    """
    with suppress(OSError, ScaError):
        paths = Path().glob(str(layout.get_run_file_path("*", "*", "*", CHECKPOINT_NAME)))
        keys = {path: stamps.read_key(path) for path in sorted(paths)}
        unknown = [path for path, key in keys.items() if not (key and path_exists(store.root / "train" / key))]
        import_runs(store, unknown, wait=False)
