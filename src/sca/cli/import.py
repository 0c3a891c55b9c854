"""`sca import`: verify a bundle from `sca export`, and unpack it as a project. Its config and plugins are not run."""

import gzip
import hashlib
import json
import shutil
import tarfile
import zlib
from argparse import Namespace
from pathlib import Path
from typing import Any

from sca.cache import layout
from sca.cache.store import list_directory
from sca.cli.export import FORMAT, MANIFEST_NAME, get_library_versions, is_reserved_name
from sca.settings.errors import ScaError
from sca.settings.fields import check_name
from sca.settings.files import PROJECT

SNAKEFILE = """\
from sca.settings.files import PROJECT


include: PROJECT / "Snakefile"


rule bundled_report:
    default_target: True
    input:
        "{report}",
"""


def _hash_members(tar: tarfile.TarFile) -> dict[str, str]:
    """Return the SHA-256 of each member. Raise `ValueError` unless each is a distinct file within the directory."""
    hashes = {}
    for member in tar:
        name = member.name
        is_contained = name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))
        if not (member.isfile() and is_contained) or is_reserved_name(name) or name in hashes:
            raise ValueError(f"its entry {name!r} is not allowed")
        file: Any = tar.extractfile(member)
        hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _verify_bundle(tar: tarfile.TarFile) -> dict[str, Any]:
    """Return the manifest of the bundle, or raise `ValueError` if it does not describe exactly the other members."""
    hashes = _hash_members(tar)
    manifest_file: Any = tar.extractfile(MANIFEST_NAME) if hashes.pop(MANIFEST_NAME, None) else None
    match manifest := manifest_file and json.load(manifest_file):
        case {"format": other_format} if other_format != FORMAT:
            raise ValueError(f"it has format {other_format!r} and this sca reads format {FORMAT}; upgrade sca")
        case {"format": _, "experiment": str(experiment), "versions": dict(), "files": dict(expected)}:
            check_name(experiment)
            for name in sorted(hashes | expected):
                if hashes.get(name) != expected.get(name):
                    raise ValueError(f"its entry {name!r} is missing, is unlisted, or does not have the listed hash")
            return dict(manifest)
    raise ValueError(f"it has no valid {MANIFEST_NAME}")


def _write_project(tar: tarfile.TarFile, directory: Path, report_path: Path) -> None:
    """Unpack `tar` into the empty `directory`, which is left empty on failure."""
    try:
        tar.extractall(directory, filter="data")
        shutil.copytree(PROJECT / "profiles", directory / "profiles")
        (directory / "Snakefile").write_text(SNAKEFILE.format(report=report_path), encoding="utf-8")
    except BaseException:
        for path in list_directory(directory):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def run_command(arguments: Namespace) -> None:
    directory = arguments.directory
    if directory.is_file() or list_directory(directory):
        raise ScaError(f"{directory} is not an empty directory; nothing was written.")
    try:
        with gzip.open(arguments.bundle) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            manifest = _verify_bundle(tar)
            while stream.read(2**20):  # gzip's checksum, which covers the manifest too, is at the end
                pass
            report_path = layout.get_path("report", experiment=manifest["experiment"])
            _write_project(tar, directory, report_path)
    except (ValueError, EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        raise ScaError(f"{arguments.bundle} is damaged or is not a bundle: {error}. Nothing was written.") from None
    print(f"Wrote a project to {directory}. There, run: snakemake --cores 4 {report_path}")
    if user_files := [name for name in manifest["files"] if not name.startswith(".store/") and name != "config.yaml"]:
        print(f"That runs any code among the author's files, so read them first: {', '.join(user_files)}.")
    for name, installed in get_library_versions().items():
        if (exported := manifest["versions"].get(name, installed)) != installed:
            print(f"It was exported with {name} {exported!r}, and you have {installed!r}.")
