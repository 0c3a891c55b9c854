"""From the paper (arXiv 2512.12469): anchor red in a colour autoencoder, and delete it.

    python examples/autoencoder.py [--seeds 60]

The schedules are the paper's, so the weights are fixed and not balanced.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
import torch
import torch.nn.functional as F
from joblib import Parallel, delayed
from torch import nn

import sca
from sca.method.schedules import keyframes

STEP_COUNT = 1500
# Keyframes, by step.
LEARNING_RATE = {0: 0, 10: 0.01, 750: 0.1, 1425: 0.1, 1500: 0.05}
PULL_WEIGHT = {0: 0, 250: 0.1, 750: 0.1, 1425: 0}
REPEL_WEIGHT = {0: 0.25, 750: 0.003, 1425: 0}
OPPOSITE_WEIGHT = {0: 0, 250: 0.05, 1425: 0}  # of the penalty on max(−α, 0)
SEPARATION_WEIGHT = {250: 0.01, 750: 0.001, 1425: 0}
COLOURS = {"red": (1, 0, 0), "lime": (0.5, 1, 0), "cyan": (0, 1, 1), "purple": (0.5, 0, 1)}
COLOURS |= {"black": (0, 0, 0), "grey": (0.5, 0.5, 0.5), "white": (1, 1, 1)}


def convert_to_fractions(points: dict[int, float]) -> dict[float, float]:
    return {step / STEP_COUNT: value for step, value in points.items()}


def create_mlp(input_width: int, output_width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_width, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, output_width)
    )


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = create_mlp(3, 5)
        self.decoder = create_mlp(5, 3)

    def forward(self, rgb: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latent = F.normalize(self.encoder(rgb), dim=-1)
        return self.decoder(latent), latent


def train_and_measure(seed: int) -> pd.DataFrame:
    """Train one model, and return each named colour's squared error, and its rise under the edit."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = Autoencoder()
    pull, repel = convert_to_fractions(PULL_WEIGHT), convert_to_fractions(REPEL_WEIGHT)
    anchor = sca.Anchor(model, ["encoder"], ["red"], balance=False, steps=STEP_COUNT, pull=pull, repel=repel)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 8)] * 3)
    red, green, blue = grid.T
    label_probability = 0.08 * (red * (1 - green / 2 - blue / 2)) ** 8
    learning_rates, opposite_weights, separation_weights = (
        keyframes(list(points.items()), np.arange(STEP_COUNT))
        for points in (LEARNING_RATE, OPPOSITE_WEIGHT, SEPARATION_WEIGHT)
    )
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(STEP_COUNT):
        optimiser.param_groups[0]["lr"] = learning_rates[step]
        batch = torch.randperm(len(grid))[:64]
        output, latent = model(grid[batch])
        similarity = (1 + latent @ latent.T) / 2  # [example, example], in [0, 1]
        separation_loss = similarity.clamp(min=0.5).pow(100).fill_diagonal_(0).sum(1).mean()
        loss = F.mse_loss(output, grid[batch]) + anchor.loss(torch.rand(64) < label_probability[batch])
        loss = loss + opposite_weights[step] * F.relu(-anchor.alignment()).mean()
        loss = loss + separation_weights[step] * separation_loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    def compute_errors(rgb: torch.Tensor) -> np.ndarray:
        return (model(rgb)[0].clamp(0, 1) - rgb).square().mean(1).numpy(force=True)

    colours = torch.tensor(list(COLOURS.values()))
    unedited_errors = compute_errors(colours)
    with anchor.edit("red"):
        rise = compute_errors(colours) - unedited_errors
    return pd.DataFrame({"seed": seed, "colour": list(COLOURS), "error": unedited_errors, "rise": rise})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("results/autoencoder"))
    arguments = parser.parse_args()
    frames = Parallel(n_jobs=-1)(delayed(train_and_measure)(seed) for seed in range(arguments.seeds))
    table = pd.concat(frames, ignore_index=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out / "autoencoder.csv", index=False)
    palette = COLOURS | {"white": (0.85, 0.85, 0.85)}
    figure = sns.catplot(table, x="rise", y="colour", hue="colour", palette=palette, height=3, aspect=1.8, alpha=0.6)
    figure.set_axis_labels("rise in squared error when the axis is deleted; a dot is a seed", "")
    figure.savefig(arguments.out / "autoencoder.png", dpi=150)

    rise = table.pivot(index="seed", columns="colour", values="rise")[list(COLOURS)]
    worst_other = rise.drop(columns="red").max(axis=1)
    print(rise.agg(["median", "min", "max"]).T.round(4))
    for min_rise, max_other_rise in ((0.1, 0.01), (0.3, 0.001)):
        seed_count = ((rise["red"] > min_rise) & (worst_other < max_other_rise)).sum()
        outcome = f"Red rises by over {min_rise} and no other colour by {max_other_rise}"
        print(f"{outcome} on {seed_count} of {len(rise)} seeds.")


if __name__ == "__main__":
    main()
