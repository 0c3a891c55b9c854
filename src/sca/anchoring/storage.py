"""The file anchor.json, which holds an anchor's options and state."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sca.anchoring.options import AnchorOptions
from sca.cache.store import write_atomically
from sca.settings.errors import ScaError

STATE_FILE_NAME = "anchor.json"
FORMAT_VERSION = 2


def upgrade_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with the entries that format 1 lacks. That format does not count labels, so assume one a call."""
    statistics = [{"labelled_count": 1, "call_count": 1} for _ in state["gains"]]
    return {"direction_init": "axis", "statistics": statistics} | dict(state)


def write_state_file(directory: Path | str, options: AnchorOptions, state: Mapping[str, Any]) -> None:
    """Write `options` and `state` to anchor.json in `directory`."""
    contents = {"format": FORMAT_VERSION, "options": json.loads(options.model_dump_json()), "state": state}
    with write_atomically(Path(directory, STATE_FILE_NAME)) as temporary_path:
        temporary_path.write_text(json.dumps(contents, indent=1), encoding="utf-8")


def read_state_file(directory: Path | str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options and the state from anchor.json in `directory`."""
    path = Path(directory, STATE_FILE_NAME)
    try:
        contents = json.loads(path.read_bytes())
        if contents["format"] <= FORMAT_VERSION:
            return {"direction_init": "axis"} | contents["options"], contents["state"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ScaError(f"{path} cannot be read as a saved anchor: {error}") from None
    raise ScaError(f"{path} has format {contents['format']} and this sca reads format {FORMAT_VERSION}; upgrade sca.")
