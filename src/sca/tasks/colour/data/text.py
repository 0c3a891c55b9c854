"""Parsing and formatting of contexts as text: `#f00 ? #0ff = #fff, #ff0 ? #f00 =`."""

import re
from typing import NoReturn

import numpy as np

from sca.settings.errors import ScaError
from sca.tasks.colour.data.colours import Array, get_hex_codes
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, EQUALS_OFFSET

UNANSWERED = -1
_CLAUSE_PATTERN = ("a colour", "?", "a colour", "=", "a colour", ",")


def _raise_parse_error(line: str, start: int, end: int, message: str) -> NoReturn:
    raise ScaError(f"{message}\n  {line}\n  {' ' * start}{'^' * max(1, end - start)}")


def _expand_hex_code(code: str) -> str:
    return re.sub(r"(\w)", r"\1\1", code) if len(code) == 4 else code


def _parse_colour(line: str, token: re.Match[str], levels: int) -> int:
    """Return the index of the grid colour that `token`, a match within `line`, writes as `#rgb` or `#rrggbb`."""
    code = token[0].lower()
    if not re.fullmatch(r"#([0-9a-f]{3}){1,2}", code):
        _raise_parse_error(line, *token.span(), f"expected a colour such as #f00, got {token[0]!r}.")
    long_code = _expand_hex_code(code)
    rgb = np.array(list(bytes.fromhex(long_code[1:]))) / 255
    nearest = int(np.rint(rgb * (levels - 1)) @ [levels**2, levels, 1])
    codes = get_hex_codes(levels)
    if long_code != _expand_hex_code(codes[nearest]):
        channel_digits = " ".join(grid_code[-1] for grid_code in codes[:levels])
        message = f"{token[0]} is off the grid, whose channels are {channel_digits}. The nearest is {codes[nearest]}."
        _raise_parse_error(line, *token.span(), message)
    return nearest


def parse_line(line: str, levels: int) -> Array:
    """Return the colours [k + 1, 3] of `line`. If it omits the query's answer, that is `UNANSWERED`."""
    line = re.sub(r"\s", " ", line).rstrip(" ⏎")
    tokens = list(re.finditer(r"[?=,]|[^ ?=,]+", line))
    colours = []
    for index, token in enumerate(tokens):
        expected = _CLAUSE_PATTERN[index % CLAUSE_LENGTH]
        if index % 2 == 0:
            colours.append(_parse_colour(line, token, levels))
        elif token[0] != expected:
            _raise_parse_error(line, *token.span(), f"expected {expected!r}, got {token[0]!r}.")
    example_count, query_length = divmod(len(tokens), CLAUSE_LENGTH)
    if query_length not in (EQUALS_OFFSET + 1, EQUALS_OFFSET + 2):
        message = f"expected {_CLAUSE_PATTERN[query_length]} here: a line ends with a query such as `#f00 ? #0ff =`."
        _raise_parse_error(line, len(line), len(line), message)
    if example_count > 20:
        raise ScaError(f"expected a context of at most 20 examples, got {example_count}.")
    if query_length == EQUALS_OFFSET + 1:
        colours.append(UNANSWERED)
    return np.array(colours).reshape(-1, 3)


def format_line(context: Array, names: list[str]) -> str:
    """Return `context` [k + 1, 3] as text, with each colour written as its entry in `names`."""
    clauses = (f"{names[a]} ? {names[b]} = {'' if y == UNANSWERED else names[y]}" for a, b, y in context)
    return ", ".join(clauses).rstrip()
