"""A hidden file beside each job's first output, with its key and the hashes of its files.

Unlike Snakemake's own records, a stamp survives the deletion of .snakemake/, and detects a modified output.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sca.cache.code import are_fingerprints_current
from sca.cache.keys import Key
from sca.cache.store import KEY_PATTERN, hash_file, write_atomically
from sca.settings.files import path_exists


def get_stamp_path(first_output: Path) -> Path:
    """Return the path of the stamp of the job with this first output."""
    return first_output.with_name(f".{first_output.name}.key")


def write_stamp(outputs: Sequence[Path], key: Key, inputs: Iterable[Path], backends: Mapping[str, str]) -> None:
    """Record that `outputs` were made under `key` from `inputs`, by backend modules with these fingerprints."""
    stamp = {
        "key": str(key),
        "hashes": [hash_file(path) for path in outputs],
        "inputs": {os.path.relpath(path, outputs[0].parent): hash_file(path) for path in inputs},
        "backends": backends,
    }
    with write_atomically(get_stamp_path(outputs[0])) as path:
        path.write_text(json.dumps(stamp), encoding="utf-8")


def read_stamp(first_output: Path) -> dict[str, Any]:
    """Return a job's stamp. Every field is empty if the stamp is missing or malformed."""
    empty: dict[str, Any] = {"key": "", "hashes": [], "inputs": {}, "backends": {}}
    try:
        stamp = json.loads(get_stamp_path(first_output).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return empty | {"key": read_key(first_output)}
    if not isinstance(stamp, dict):
        return empty
    return empty | {name: value for name, value in stamp.items() if type(value) is type(empty.get(name))}


def read_key(first_output: Path) -> str:
    """Return the key in a job's stamp, even a malformed one, or "" if there is none."""
    try:
        match = re.search(KEY_PATTERN.encode(), get_stamp_path(first_output).read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return ""
    return match[0].decode() if match else ""


def list_inputs(first_output: Path) -> dict[Path, str]:
    """Return the hash that each input had when the job ran."""
    inputs = read_stamp(first_output)["inputs"]
    return {Path(os.path.normpath(first_output.parent / name)): checksum for name, checksum in inputs.items()}


def _is_modified(path: Path, checksum: str) -> bool:
    return path_exists(path) and hash_file(path) != checksum


def is_stale(outputs: Sequence[Path], key: Key, checks_backends: bool = True) -> bool:
    """Return whether the job must run again. A missing file does not count, since Snakemake detects that."""
    stamp = read_stamp(outputs[0])
    if stamp["key"] != str(key) or len(stamp["hashes"]) != len(outputs):
        return True
    if checks_backends and not are_fingerprints_current(stamp["backends"]):
        return True
    checksums = dict(zip(outputs, stamp["hashes"], strict=True)) | list_inputs(outputs[0])
    return any(_is_modified(path, checksum) for path, checksum in checksums.items())


def list_unmodified(outputs: Sequence[Path]) -> list[Path]:
    """Return those of a job's `outputs` that exist and still have a hash that is in its stamp."""
    hashes = read_stamp(outputs[0])["hashes"]
    return [path for path in outputs if path.is_file() and hash_file(path) in hashes]


def list_stamps(results: Path) -> Iterator[tuple[Path, str]]:
    """Yield the first output and the key of every job under `results`. An unreadable directory is an error."""
    try:
        children = sorted(results.iterdir())
    except FileNotFoundError, NotADirectoryError:
        if results.is_symlink():
            results.stat()  # raises for a dangling link, whose target may be on a disk that is not mounted
        return
    for path in children:
        if match := re.fullmatch(r"\.(.+)\.key", path.name):
            yield results / match[1], read_key(results / match[1])
        elif not path.is_file():  # which is also false for a path that cannot be examined
            yield from list_stamps(path)
