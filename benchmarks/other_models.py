"""sca.Anchor's defaults on twelve small classifiers of scikit-learn's digits, with 15 images of one digit labelled.

    python benchmarks/other_models.py

None of these models or seeds played a part in choosing the defaults.
"""

from itertools import chain, product, repeat

import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sca

SEEDS = range(14, 17)  # each anchors the digit `seed % 10`
EPOCH_COUNT = 20
# The edit works if it leaves the digit at most this accuracy, and costs the others at most this much of theirs.
MAX_EDITED_ACCURACY, MAX_SPILL = 0.2, 0.03


class ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return h + self.branch(h)


class LastState(nn.Module):
    def forward(self, output: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return output[0][:, -1]


def create_models() -> dict[str, tuple[nn.Module, str | None]]:
    """Return each model with its site: the output of its last hidden layer, or None for the sites that are found."""
    Linear, ReLU, rows = nn.Linear, nn.ReLU, nn.Unflatten(1, (8, 8))
    encoder_layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    convolution = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 6, 3), ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    bodies = {  # the layers before the readout, their output width, and whether the sites are found
        "SiLU, found site": ([Linear(64, 48), nn.SiLU(), Linear(48, 48), nn.SiLU()], 48, True),
        "leaky ReLU, 3 layers": ([m for size in (64, 40, 40) for m in (Linear(size, 40), nn.LeakyReLU())], 40, False),
        "ELU, 128 wide": ([Linear(64, 128), nn.ELU()], 128, False),
        "sigmoid": ([Linear(64, 48), nn.Sigmoid()], 48, False),
        "batch norm": ([Linear(64, 48), nn.BatchNorm1d(48), ReLU()], 48, False),
        "layer norm": ([Linear(64, 48), ReLU(), Linear(48, 24), nn.LayerNorm(24)], 24, False),
        "dropout": ([Linear(64, 96), ReLU(), nn.Dropout(0.3), Linear(96, 48), ReLU()], 48, False),
        "linear bottleneck": ([Linear(64, 48), ReLU(), Linear(48, 8)], 8, False),
        "residual, found sites": ([Linear(64, 32), nn.Sequential(ResidualBlock(), ResidualBlock())], 32, True),
        "CNN": ([*convolution, Linear(54, 32), ReLU()], 32, False),
        "GRU": ([rows, nn.GRU(8, 32, batch_first=True), LastState()], 32, False),
        "transformer": ([rows, Linear(8, 16), encoder_layer, nn.Flatten(), Linear(128, 32)], 32, False),
    }
    return {
        name: (nn.Sequential(*layers, Linear(width, 10)), None if is_found else str(len(layers) - 1))
        for name, (layers, width, is_found) in bodies.items()
    }


def train_and_measure(name: str, seed: int, is_edit_aware: bool) -> dict[str, float]:
    """Return the test accuracy on the digit and on the others, unedited and edited."""
    images, digits = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    x_test, x = (images.float() / 16)[order].tensor_split([500])
    y_test, y = digits[order].tensor_split([500])
    torch.manual_seed(seed)
    model, site = create_models()[name]
    labels = (y == seed % 10) & ((y == seed % 10).cumsum(0) <= 15)
    batches = sca.LabelledBatches(labels, 64, seed)
    anchor = sca.Anchor(model, site, ["digit"], steps=EPOCH_COUNT * len(batches))
    optimiser = torch.optim.Adam(model.parameters(), 5e-3, fused=True)

    def compute_loss(rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(x[rows]), y[rows])

    for rows in map(torch.tensor, chain.from_iterable(repeat(batches, EPOCH_COUNT))):
        loss = compute_loss(rows) + anchor.loss(labels[rows])
        if is_edit_aware:
            loss = loss + anchor.compute_edited_loss(lambda indices, rows=rows: compute_loss(rows[indices]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    is_digit, accuracies = y_test == seed % 10, {}
    for dose in (0, 1):
        with anchor.edit(dose=dose):
            is_correct = (model.eval()(x_test).argmax(1) == y_test).float()
        accuracies[f"digit, dose {dose}"] = is_correct[is_digit].mean().item()
        accuracies[f"others, dose {dose}"] = is_correct[~is_digit].mean().item()
    return accuracies


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = []
    for is_edit_aware, name, seed in product((False, True), create_models(), SEEDS):
        results.append({"edit_aware": is_edit_aware, "model": name} | train_and_measure(name, seed, is_edit_aware))
    table = pd.DataFrame(results).groupby(["edit_aware", "model"], sort=False).mean()
    spill = table["others, dose 0"] - table["others, dose 1"]
    table["works"] = (table["digit, dose 1"] <= MAX_EDITED_ACCURACY) & (spill <= MAX_SPILL)
    print(table.round(3).to_string(), table.groupby("edit_aware")["works"].sum(), sep="\n\n")
