"""Groups of texts as windows of bytes, for the language examples."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from sca.tasks.text.data import read_fortunes, read_texts

WINDOW_LENGTH = 48  # bytes in a window, after the start token 0
MIN_GROUP_SIZE = 30  # texts in a group
MAX_SPLIT_SIZES = {"test": 300, "tuning": 100}  # texts of each group


def sample_windows(texts: list[bytes], rng: np.random.Generator) -> torch.Tensor:
    """Return [text, 1 + WINDOW_LENGTH]: the start token, then a random substring of each of `texts`."""
    starts = rng.integers([len(text) - WINDOW_LENGTH + 1 for text in texts])
    return torch.tensor([[0, *text[start : start + WINDOW_LENGTH]] for text, start in zip(texts, starts, strict=True)])


@dataclass
class Texts:
    """The first `labelled_count` of the concept's training texts have a label."""

    concept: str
    labelled_count: int
    training: dict[str, list[bytes]]
    tuning: dict[str, torch.Tensor]
    test: dict[str, torch.Tensor]

    def iter_batches(
        self, batch_size: int, seed: int, withhold_concept: bool = False
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield windows and labels indefinitely. A batch starts with a labelled text, unless `withhold_concept`."""
        rng = np.random.default_rng(seed)
        groups = [group for group in self.training if not (withhold_concept and group == self.concept)]
        while True:
            sampled_groups = rng.choice(groups, batch_size).tolist()  # uniformly, whatever their sizes
            samples = [(group, rng.integers(len(self.training[group]))) for group in sampled_groups]
            texts = [self.training[group][index] for group, index in samples]
            labels = [group == self.concept and index < self.labelled_count for group, index in samples]
            if not withhold_concept:
                texts[0], labels[0] = self.training[self.concept][rng.integers(self.labelled_count)], True
            yield sample_windows(texts, rng), torch.tensor(labels)

    def create_fitting_set(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return windows of the labelled texts and of the other groups' tuning texts, with their labels."""
        others = torch.cat([windows for group, windows in self.tuning.items() if group != self.concept])
        labelled = [self.training[self.concept][index % self.labelled_count] for index in range(2 * len(others))]
        windows = torch.cat([sample_windows(labelled, np.random.default_rng(0)), others])
        return windows, torch.arange(len(windows)) < len(labelled)


def load_texts(path: Path, concept: str, labelled_fraction: float) -> Texts:
    """Split each group into test, tuning and training texts. Drop duplicates, and texts shorter than a window."""
    if not 0 < labelled_fraction <= 1:
        raise ValueError(f"--labelled must be in (0, 1], got {labelled_fraction}.")
    table = read_fortunes(path) if path.is_dir() or not path.suffix else read_texts(path)
    names = list(table["group"].unique())
    if concept not in names or len(names) < 2:
        raise ValueError(f"--remove must be one of two or more groups; got {concept!r}, and there are {names[:20]}.")
    table["text"] = [unicodedata.normalize("NFC", " ".join(text.split())).encode() for text in table["text"]]
    table = table.drop_duplicates("text").sample(frac=1, random_state=0)
    splits: dict[str, dict] = {"training": {}, "tuning": {}, "test": {}}
    for group in sorted(names):
        texts = [text for text in table.loc[table["group"] == group, "text"] if len(text) >= WINDOW_LENGTH]
        if len(texts) < MIN_GROUP_SIZE:
            expected = f"{MIN_GROUP_SIZE} distinct texts of {WINDOW_LENGTH} bytes or more"
            raise ValueError(f"the group {group!r} needs {expected}, got {len(texts)}.")
        tenth = len(texts) // 10
        for split, max_size in MAX_SPLIT_SIZES.items():
            count = min(max_size, tenth)
            splits[split][group] = sample_windows(texts[:count], np.random.default_rng(0))
            texts = texts[count:]
        splits["training"][group] = texts
    return Texts(concept, max(1, int(labelled_fraction * len(splits["training"][concept]))), **splits)
