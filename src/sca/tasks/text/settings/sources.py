"""Identifying a data file or a pretrained model by its contents, so that no path enters a key."""

import re
from functools import cache
from pathlib import Path

lazy import huggingface_hub

from sca import DISTRIBUTION
from sca.cache.outline import hash_json
from sca.cache.store import hash_file, list_directory
from sca.settings.errors import ScaError
from sca.settings.parse_cache import load_cached

DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
MAX_FILE_BYTES = 10**9
FORTUNE_DIRECTORIES = {"english": "", "spanish": "es", "german": "de"}  # in Debian's layout
MISSING_EXTRA_MESSAGE = f"the text task needs the extra `hf`: pip install '{DISTRIBUTION}[hf]'"


def hash_files(paths: list[Path], root: Path) -> str:
    """Return a hash of the contents of `paths` and of their names within `root`, which is not hashed."""
    root_depth = len(root.absolute().parts)
    paths_by_name = {"/".join(path.absolute().parts[root_depth:]): path for path in paths}

    def compute_hash() -> str:
        return hash_json({name: hash_file(path) for name, path in paths_by_name.items()})

    try:
        # Through the user's cache, since every job of a call would read gigabytes again.
        versions = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]
        return str(load_cached(f"file hashes {root.absolute()} {list(paths_by_name)} {versions}", compute_hash))
    except OSError as error:
        raise ScaError(f"cannot read {Path(error.filename or root).absolute()}: {error.strerror}.") from None


@cache  # each condition of each scale asks, and `directory` is absolute
def list_fortune_files(directory: Path) -> dict[Path, str]:
    """Return the language of each file of fortunes under `directory`, without indices and ASCII art."""
    return {
        path: language
        for language, name in FORTUNE_DIRECTORIES.items()
        for path in list_directory(directory / name)
        if path.is_file() and not (path.is_symlink() or re.search(r"ascii|\bart\b|\.(dat|u8)$", path.name))
    }


def list_data_files(path: Path) -> list[Path]:
    """Return the files that `task.data_file` names. A path without a suffix is a directory of fortunes."""
    return [path] if path.suffix else list(list_fortune_files(path.absolute()))


def hash_data(path: Path) -> str:
    """Return the hash of the texts at `path`, after checking the suffix and the size."""
    if path.suffix.lower() not in DATA_SUFFIXES and (path.suffix or path.is_file()):
        raise ScaError(f"expected a file whose name ends in one of {', '.join(DATA_SUFFIXES)}, got {str(path)!r}.")
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise ScaError(f"expected at most {MAX_FILE_BYTES:,} bytes, got {path.stat().st_size:,}; give a sample of it.")
    return hash_files(list_data_files(path), path)


def list_model_files(directory: Path) -> list[Path]:
    """Return the files of a model's directory, or none for a hub name."""
    return [path for path in list_directory(directory) if path.is_file() and not path.name.startswith(".")]


def find_model_config(name: str, revision: str | None) -> Path:
    """Return the config.json of a directory or a hub name. A cached revision is used without asking the hub."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise ScaError(f"the directory {name} has no config.json; expected what `save_pretrained` writes.")
        return Path(name, "config.json")
    try:
        cached_path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except ModuleNotFoundError:
        raise ScaError(MISSING_EXTRA_MESSAGE) from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ScaError(f"{name!r} is no directory, and the Hugging Face hub does not give it: {reason}") from None


def identify_model(name: str, revision: str | None) -> str:
    """Return `name@commit` for a hub name, and for a directory, the hash of its files."""
    if Path(name).is_dir():
        if revision:
            raise ScaError(f"`revision` is for a hub name, and {name} is a directory.")
        directory = find_model_config(name, None).parent
        return hash_files(list_model_files(directory), directory)
    is_commit = revision and re.fullmatch("[0-9a-f]{40}", revision)
    commit = revision if is_commit else find_model_config(name, revision).parent.name
    return f"{name}@{commit}"
