"""The fixed labels that every removal method receives, and the exact targets conditioned on them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sca.settings.recipe import LabelShares
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.datasets import CHUNK_SIZE, Corpus
from sca.tasks.colour.data.ideal import compute_answer_sources
from sca.tasks.colour.settings.task_config import TaskConfig
from sca.tasks.colour.training.batches import FIXED_LABEL_STREAM, draw_uniform


class FixedLabels(NamedTuple):
    """The label of each line of a corpus: forget, retain or neither."""

    forget: Array  # [line]: labelled as the concept's. An anchor without `redraw` has the same labels.
    retain: Array  # [line]: labelled as another op's
    likelihood: Array  # [line, op]: the probability of this line's label, given each op


def draw_fixed_labels(task: TaskConfig, corpus: Corpus, seed: int, shares: LabelShares) -> FixedLabels:
    """Label each line with its probability in `shares`. Without a retain share, the two counts are equal."""
    forget_rate, retain_rate = shares
    uniform = draw_uniform(torch.tensor(seed), FIXED_LABEL_STREAM, torch.arange(len(corpus.op))).numpy()
    is_concept_op = np.isin(task.ops, task.concepts)  # [op]
    is_concept_line = is_concept_op[corpus.op]
    forget = is_concept_line & (uniform < forget_rate)
    if retain_rate is None:
        training = slice(task.training_contexts)
        thresholds = np.append(np.sort(uniform[training][~is_concept_line[training]]), 1)  # the i-th selects i lines
        retain_rate = thresholds[min(int(forget[training].sum()), len(thresholds) - 1)]
    retain = ~is_concept_line & (uniform < retain_rate)
    likelihood = np.select(
        [forget[:, None], retain[:, None]],
        [forget_rate * is_concept_op, retain_rate * ~is_concept_op],
        default=1 - np.where(is_concept_op, forget_rate, retain_rate),
    )
    return FixedLabels(forget, retain, likelihood)


def condition_targets_on_labels(task: TaskConfig, corpus: Corpus, labels: FixedLabels) -> Corpus:
    """Return `corpus` with each line's exact targets conditioned on its label.

    A method treats a line according to its label. Unconditioned targets would train the concept on every line that
    might be the concept's, so their expected gradient would differ from that of sampled targets.
    """
    prior = labels.likelihood * ~np.isin(task.ops, task.withhold)
    sources = np.empty_like(corpus.sources)
    for k in task.examples:
        lines, clauses, contexts = corpus.select_by_example_count(k)
        for start in range(0, len(lines), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            sources[clauses[chunk]] = compute_answer_sources(task.grammar, contexts[chunk], prior[lines[chunk], None])
    return replace(corpus, sources=sources)
