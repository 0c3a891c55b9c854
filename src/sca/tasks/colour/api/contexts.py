"""Contexts as input to a model, with the ideal predictor's posterior and predictives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from pydantic import Field
lazy import torch

from sca.settings.errors import ScaError, describe_unknown, validate_settings
from sca.settings.fields import Settings, parse_list
from sca.tasks.colour.data import contexts, ideal
from sca.tasks.colour.data.colours import Array, get_hex_codes
from sca.tasks.colour.data.text import UNANSWERED, format_line, parse_line
from sca.tasks.colour.settings.task_config import TaskConfig

MAX_DISPLAYED_CONTEXTS = 20
PREDICTIVE_KINDS = ("bayes", "floor", "null")


@dataclass(frozen=True, eq=False)
class Contexts:
    """Lines with the same number of examples. They can be indexed and sliced."""

    task: TaskConfig
    colours: Array  # [context, k + 1, 3]: a, b and the answer of each example, then of the query
    ops: Array | None = None  # [context]: the true op's name, where it is known

    def __len__(self) -> int:
        return len(self.colours)

    def __getitem__(self, index: int | slice | Array) -> Contexts:
        indices = np.atleast_1d(np.arange(len(self))[index])
        return Contexts(self.task, self.colours[indices], None if self.ops is None else self.ops[indices])

    @property
    def has_answers(self) -> bool:
        """Whether every query has its answer."""
        return not (self.colours == UNANSWERED).any()

    @property
    def tokens(self) -> torch.Tensor:
        """[context, token]. Without their answers, the lines end at the query's `=`."""
        tokens = torch.from_numpy(contexts.tokenize_contexts(self.colours, self.task.levels)).long()
        return tokens if self.has_answers else tokens[:, : contexts.QUERY_ANSWER]

    def posterior(self) -> pd.DataFrame:
        """Return the posterior [context, op]."""
        return pd.DataFrame(ideal.compute_posterior(self.task.grammar, self.colours), columns=list(self.task.ops))

    def predictive(self, kind: str = "bayes", concept: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return the predictive [context, colour] of this `kind`. `null` excludes `concept`, by default the first."""
        if kind not in PREDICTIVE_KINDS:
            raise ScaError(describe_unknown("predictive", kind, PREDICTIVE_KINDS))
        if concept is not None and kind != "null":
            raise ScaError(f"concept: only the 'null' predictive takes one, and kind is {kind!r}.")
        excluded_ops = self.task.concepts[:1] if concept is None else parse_list(concept)
        for op in excluded_ops:
            if op not in self.task.ops:
                raise ScaError(describe_unknown("op", op, self.task.ops))
        if not 0 < len(set(excluded_ops)) < len(self.task.ops):
            raise ScaError(f"concept: expected at least one op and fewer than all, got {concept!r}.")
        predictives = ideal.compute_predictives(self.task.grammar, self.colours)
        p = predictives.compute_null(*excluded_ops) if kind == "null" else getattr(predictives, kind)
        return pd.DataFrame(p, columns=get_hex_codes(self.task.levels))

    def _format_lines(self, colour_labels: list[str]) -> list[str]:
        lines = [format_line(context, colour_labels) for context in self.colours[:MAX_DISPLAYED_CONTEXTS]]
        if self.ops is not None:
            lines = [f"{line}  ({escape(op)})" for line, op in zip(lines, self.ops, strict=False)]
        if len(self) > len(lines):
            lines.append(f"and {len(self) - len(lines):,} more")
        return lines

    def __repr__(self) -> str:
        return "\n".join(self._format_lines(get_hex_codes(self.task.levels)))

    def _repr_html_(self) -> str:
        style = "display:inline-block;width:1.2em;height:1.2em;vertical-align:middle;border:1px solid #888"
        codes = get_hex_codes(self.task.levels)
        swatches = [f'<span title="{code}" style="{style};background:{code}"></span>' for code in codes]
        return f'<div style="line-height:1.8">{"<br>".join(self._format_lines(swatches))}</div>'


class _SampleArguments(Settings):
    n: int = Field(ge=1)
    examples: int = Field(ge=0, le=20)
    seed: int = Field(ge=0)


def _check_task(task: object) -> None:
    if not isinstance(task, TaskConfig):
        raise ScaError(f"task: expected `model.task` or `recipe.task`, got a {type(task).__name__}.")


def sample(task: TaskConfig, n: int = 8, op: str | None = None, examples: int | None = None, seed: int = 0) -> Contexts:
    """Return `n` random contexts of `op`, or by default of uniformly drawn ops."""
    _check_task(task)
    examples = task.usual_examples if examples is None else examples
    arguments = validate_settings(_SampleArguments, {"n": n, "examples": examples, "seed": seed})
    n, examples, seed = arguments.n, arguments.examples, arguments.seed
    if op is not None and op not in task.ops:
        raise ScaError(describe_unknown("op", op, task.ops))
    rng = np.random.default_rng(seed).spawn(1)[0]  # a child stream, so that no `seed` reproduces the corpus
    ops = rng.integers(len(task.ops), size=n) if op is None else np.full(n, task.ops.index(op))
    return Contexts(task, contexts.sample_contexts(task.grammar, ops, examples, rng), np.array(task.ops)[ops])


def parse(task: TaskConfig, lines: str | Iterable[str]) -> Contexts:
    """Return the contexts in `lines`, one per line of text."""
    _check_task(task)
    items = list(lines) if isinstance(lines, Iterable) and not isinstance(lines, str) else [lines]
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items):
        raise ScaError(f"expected contexts, or lines of text such as '#f00 ? #0ff =', got a {type(lines).__name__}.")
    parsed = [parse_line(line, task.levels) for text in texts for line in text.splitlines() if line.strip()]
    example_counts = sorted({len(context) - 1 for context in parsed})
    if len(example_counts) != 1:
        raise ScaError(f"lines: expected one or more with the same number of examples, got {example_counts or 'none'}.")
    return Contexts(task, np.stack(parsed))
