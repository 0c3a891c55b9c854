"""Keys. An artifact's key hashes its settings, its inputs' keys and the code that makes it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from sca.cache.code import hash_json


class Key(NamedTuple):
    """In two halves, so that a run can still be found by its settings after the code has changed."""

    settings: str
    code: str

    def __str__(self) -> str:
        return f"{self.settings}-{self.code}"


def make_key(settings: Any, code: Iterable[str], inputs: Iterable[Key] = ()) -> Key:
    """`code` is fingerprints."""
    inputs = list(inputs)
    return Key(
        hash_json([to_jsonable_python(settings), [key.settings for key in inputs]]),
        hash_json([list(code), [key.code for key in inputs]]),
    )
