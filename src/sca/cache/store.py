"""The store: costly results by key, in a directory that no rule declares.

    <kind>/<key>/     the files, and a manifest of their hashes, their inputs' hash and their backends' fingerprints
    resume/<key>      the state of a run that has not finished
    replaced/<key>.*  an entry that another has replaced, until it is pruned
    projects/<hash>   the directory of each project that has used the store
    locks/  scratch/

An entry is created by one rename, so it is complete or absent. Writing it needs its lock. Reading needs no lock, and so
no write permission. Every file gets the permissions of the store's root.
"""

import hashlib
import json
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from sca.cache.code import are_fingerprints_current, hash_json
from sca.cache.keys import Key
from sca.cache.locks import create_shared_lock

MANIFEST = "manifest.json"
KEY_PATTERN = "[0-9a-f]{16}-[0-9a-f]{16}"
KINDS = ("corpus", "train", "score", "edit", "erase", "locate", "remove", "relearn", "measure")


@cache
def _hash_file_version(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, which is read again only if it has been modified."""
    status = path.stat()
    return _hash_file_version(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def hash_inputs(paths: Iterable[Path]) -> str:
    """Return an entry's `made_from`. A retrained run keeps its key but maybe not its weights, so contents count."""
    return combine_hashes([hash_file(path) for path in paths])


def combine_hashes(hashes: list[str]) -> str:
    """Return the `made_from` of input files that have these `hashes`."""
    return hash_json(sorted(hashes)) if hashes else ""


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted children of `directory`, or [] if it is missing. Unlike `glob`, raise if it is unreadable."""
    try:
        return sorted(directory.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of an entry directory, or None if it is missing or malformed."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
    except FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError:
        return None
    match manifest:
        case {"files": dict(), "made_from": str()} if isinstance(manifest.get("backends", {}), dict):
            return dict(manifest)
    return None


def verify_entry(directory: Path, sources: str | None = None) -> dict[str, str] | None:
    """Return the file hashes in an entry's manifest if its files and `sources` match it. `sources=None` matches any."""
    manifest = read_manifest(directory)
    if not manifest or sources not in (None, manifest["made_from"]):
        return None
    try:
        hashes = {name: hash_file(directory / name) for name in manifest["files"]}
    except FileNotFoundError, IsADirectoryError:
        return None
    return hashes if hashes and hashes == manifest["files"] else None


@contextmanager
def attach_filename(path: Path) -> Iterator[None]:
    """Name `path` in an error from a system call that has no filename, as a failed `write` has none."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has succeeded and the file is flushed to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with attach_filename(path):
            yield partial_path
            with partial_path.open("rb") as file:
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


class Store:
    """One directory of entries, which several calls, projects and users may share."""

    def __init__(self, root: Path, keep_stored_runs: bool = False) -> None:
        self.root = root.expanduser()
        self.keep_stored_runs = keep_stored_runs  # whether a run stays valid after its backend's code has changed
        self._keys_by_settings: dict[str, list[Key]] | None = None  # stored runs, newest first; listed once

    def _apply_permissions(self, path: Path) -> None:
        """Give `path` the permissions of the store's root."""
        mode = stat.S_IMODE(self.root.stat().st_mode)
        with suppress(PermissionError):  # another user owns it and has done this, or the file system has no modes
            path.chmod(mode if path.is_dir() else mode & 0o666)

    def create_directory(self, name: str) -> Path:
        """Return the store's subdirectory `name`, creating it if it is missing."""
        (self.root / name).mkdir(parents=True, exist_ok=True)
        self._apply_permissions(self.root / name)
        return self.root / name

    def create_lock(self, key: Key | str) -> BaseFileLock:
        """Return the lock that must be held to write the entry of `key`."""
        return create_shared_lock(self.create_directory("locks") / str(key), mode=self.root.stat().st_mode & 0o666)

    @contextmanager
    def write_file(self, directory: str, name: str) -> Iterator[Path]:
        """Like `write_atomically`, for the file `name` in the subdirectory `directory`, which is not an entry."""
        with write_atomically(self.create_directory(directory) / name) as partial_path:
            yield partial_path
            self._apply_permissions(partial_path)

    def add_project(self, project: Path) -> None:
        """Register the directory `project`, so that a prune from another project keeps the entries that it uses."""
        with suppress(OSError), self.write_file("projects", hash_json(str(project))) as path:  # it may be read-only
            path.write_bytes(os.fsencode(project))

    def list_projects(self) -> list[Path]:
        """Return the directories of the projects that have used the store."""
        records = [path for path in list_directory(self.root / "projects") if re.fullmatch("[0-9a-f]{16}", path.name)]
        return [Path(os.fsdecode(path.read_bytes())) for path in records]

    def get_resume_path(self, key: Key | str) -> Path:
        """Return the path of the resume state of the run with `key`."""
        return self.root / "resume" / str(key)

    def get_hashes(self, kind: str, key: Key, sources: str | None = "") -> dict[str, str] | None:
        """Return the hash of each file of an entry, or None if it is missing, damaged or from an outdated backend.

        Its `made_from` must equal `sources`, unless that is None.
        """
        backends = self.get_backends(kind, key)
        is_current = self.accepts_backends(backends) if kind == "train" else are_fingerprints_current(backends)
        return verify_entry(self.root / kind / str(key), sources) if is_current else None

    def get_backends(self, kind: str, key: Key) -> dict[str, str]:
        """Return the fingerprint of each backend module that computed an entry. Entries from 0.3.0 record none."""
        manifest = read_manifest(self.root / kind / str(key)) or {}
        return dict(manifest.get("backends", {}))

    def accepts_backends(self, backends: Mapping[str, str]) -> bool:
        """Return whether a run is valid that was trained by `backends`, which maps modules to fingerprints."""
        return self.keep_stored_runs or are_fingerprints_current(backends)

    def find_entry(self, kind: str, key: Key, sources: str | None = "") -> Path | None:
        """Return the directory of an entry for which `get_hashes` succeeds, or None."""
        return self.root / kind / str(key) if self.get_hashes(kind, key, sources) else None

    def find_run_with_same_settings(self, key: Key) -> Key:
        """Return `key` if it is stored, or else the newest stored key with the same settings, or else `key`."""
        if self._keys_by_settings is None:
            self._keys_by_settings = {}
            for directory in sorted(self.root.glob("train/*"), key=lambda directory: -directory.stat().st_mtime):
                if re.fullmatch("[0-9a-f]+-[0-9a-f]+", directory.name):
                    stored_key = Key(*directory.name.split("-"))
                    self._keys_by_settings.setdefault(stored_key.settings, []).append(stored_key)
        candidates = (key, *self._keys_by_settings.get(key.settings, ()))
        return next((candidate for candidate in candidates if verify_entry(self.root / "train" / str(candidate))), key)

    @contextmanager
    def write_entry(
        self,
        kind: str,
        key: Key,
        sources: str = "",
        as_replaced: bool = False,
        backends: Mapping[str, str] | None = None,
    ) -> Iterator[Path]:
        """Yield an empty directory that becomes the entry if the block succeeds, or goes under `replaced/`.

        `backends` is read when the block ends, so it may be the dict that `track_backends` is filling.
        """
        entry = self._create_replaced_path(key) if as_replaced else self.create_directory(kind) / str(key)
        with tempfile.TemporaryDirectory(prefix=f"{key}.", dir=self.create_directory("scratch")) as scratch:
            directory = Path(scratch) / "entry"
            directory.mkdir()
            self._apply_permissions(Path(scratch))
            with attach_filename(entry):
                yield directory
                hashes = {path.name: hash_file(path) for path in directory.iterdir()}
                manifest = {"files": hashes, "made_from": sources, "backends": dict(backends or {})}
                (directory / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
            for path in (directory, *directory.iterdir()):
                self._apply_permissions(path)
            if entry.exists():  # it is damaged, or was computed from other inputs or by an outdated backend
                entry.rename(self._create_replaced_path(key))
            directory.rename(entry)

    def _create_replaced_path(self, key: Key) -> Path:
        return self.create_directory("replaced") / f"{key}.{secrets.token_hex(4)}"

    def invalidate_entry(self, kind: str, key: Key) -> None:
        """Move an entry to `replaced/`, where it stays until it is pruned, so that it is computed again."""
        with self.create_lock(key):
            directory = self.root / kind / str(key)
            if directory.exists():
                directory.rename(self._create_replaced_path(key))

    def list_replaced(self, key: Key) -> list[Path]:
        """Return the directories of the replaced entries with this key."""
        return [path for path in list_directory(self.root / "replaced") if path.name.startswith(str(key))]
