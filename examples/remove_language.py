"""Anchor one group of texts in a small language model with `sca.Anchor`, and remove it.

    python examples/remove_language.py                        # Debian's fortunes, fortunes-es and fortunes-de
    python examples/remove_language.py mine.csv --remove law  # or .jsonl, with the columns `text` and `group`

For seeds, a control and other methods of removal, see the experiment `language` in docs/texts.md.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from texts import load_texts
from transformers import LlamaConfig, LlamaForCausalLM

import sca

BATCH_SIZE, WIDTH, BLOCK_COUNT = 24, 64, 3
SITES = ["model.embed_tokens", *(f"model.layers.{i}" for i in range(BLOCK_COUNT))]
UNSCORED_PREFIX_LENGTH = 8  # bytes of context at the start of a window


def create_model() -> LlamaForCausalLM:
    shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": BLOCK_COUNT}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **shape))


def compute_loss(
    model: LlamaForCausalLM, windows: torch.Tensor, prefix_length: int = UNSCORED_PREFIX_LENGTH
) -> torch.Tensor:
    logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits[:, prefix_length:].flatten(0, 1), windows[:, prefix_length + 1 :].flatten())


def train_step(model, anchor: sca.Anchor | None, optimiser, windows: torch.Tensor, labelled: torch.Tensor) -> None:
    loss = compute_loss(model, windows, prefix_length=0)
    if anchor:
        loss = loss + anchor.loss(labelled, mask=windows[:, :-1] > 0)  # the mask excludes the start token
        loss = loss + anchor.compute_edited_loss(lambda indices: compute_loss(model, windows[indices], 0))
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="?", default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--remove", default="spanish", help="the group to anchor and remove")
    parser.add_argument("--labelled", type=float, default=0.02, help="the fraction of its texts that have a label")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/language"))
    arguments = parser.parse_args()
    try:
        texts = load_texts(arguments.texts, arguments.remove, arguments.labelled)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None

    torch.manual_seed(arguments.seed)
    model = create_model()
    anchor = sca.Anchor(model, SITES, [texts.concept], steps=arguments.steps)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    for step, batch in enumerate(islice(texts.iter_batches(BATCH_SIZE, arguments.seed), arguments.steps)):
        optimiser.param_groups[0]["lr"] = 5e-3 * min(1, (step + 1) / 30, (1 - step / arguments.steps) / 0.4 + 0.02)
        train_step(model, anchor, optimiser, *batch)

    report = anchor.report(texts.test, lambda windows: compute_loss(model, windows))
    arguments.out.mkdir(parents=True, exist_ok=True)
    report.table.to_csv(arguments.out / "language.csv", index=False)
    report.plot().savefig(arguments.out / "language.png", dpi=150)
    print(f"{report}\nThe table and the figure are in {arguments.out}.")


if __name__ == "__main__":
    main()
