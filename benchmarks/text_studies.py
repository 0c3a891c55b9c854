"""The models and data of anchor_text.py: Debian's fortunes in English, German and Spanish."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import remove_language
from texts import load_texts

FORTUNES = Path("/usr/share/games/fortunes")
# Among the English tuning texts. Any removal of German would seem to spill onto them.
GERMAN_QUOTATIONS = ("Es brilig war", "... ich bin in")


class LanguageStudy:
    """The model and the training of examples/remove_language.py. Losses are in nats a byte."""

    concepts = ("spanish",)
    max_spill = 0.03
    doses = (0.25, 0.5, 0.75, 1, 1.5, 2)
    step_count = 1000

    def __init__(self) -> None:
        self.texts = load_texts(FORTUNES, "spanish", 0.02)
        self.tuning, self.test = self.texts.tuning, self.texts.test

    def create_model(self) -> nn.Module:
        return remove_language.create_model()

    def get_learning_rate(self, step: int) -> float:
        return 5e-3 * min(1, (step + 1) / 30, (1 - step / self.step_count) / 0.4 + 0.02)

    def iter_batches(self, seed: int, withheld: str | None) -> Iterator[tuple[Tensor, Tensor]]:
        return self.texts.iter_batches(remove_language.BATCH_SIZE, seed, withhold_concept=bool(withheld))

    def create_fitting_set(self, concept: str) -> tuple[Tensor, Tensor]:
        return self.texts.create_fitting_set()

    def compute_loss(self, model: nn.Module, tokens: Tensor) -> Tensor:
        prefix_length = 0 if model.training else remove_language.UNSCORED_PREFIX_LENGTH
        return remove_language.compute_loss(model, tokens, prefix_length)


class PretrainedStudy:
    """A short fine-tune on the first tokens of each text. Losses are in nats a token.

    For speed, the vocabulary is cut to the tokens in the data, and the embedding is frozen. Each batch starts with a
    labelled text of both concepts, so one control has the same batches as both anchored runs.
    """

    concepts = ("spanish", "german")
    max_spill = 0.05
    doses = (0.25, 0.5, 0.75, 1, 1.5)
    step_count = 80
    batch_size, token_count, labelled_count = 8, 16, 64

    def __init__(self, model_name: str, uses_lora: bool) -> None:
        self.model_name, self.uses_lora = model_name, uses_lora
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        groups = {}
        for name, texts in load_texts(FORTUNES, "spanish", 1).training.items():
            rows = tokenizer([text.decode()[:200] for text in texts[:3000]], add_special_tokens=False)["input_ids"]
            rows = [[tokenizer.eos_token_id, *row[: self.token_count]] for row in rows if len(row) >= self.token_count]
            groups[name] = torch.tensor(rows[:1200])
        self.vocabulary = torch.cat(list(groups.values())).unique()
        self.test, self.tuning, self.training = {}, {}, {}
        for name, tokens in groups.items():
            splits = torch.searchsorted(self.vocabulary, tokens).tensor_split([96, 128])
            self.test[name], tuning, self.training[name] = splits
            tuning_texts = tokenizer.batch_decode(self.vocabulary[tuning[:, 1:]])
            self.tuning[name] = tuning[[not text.startswith(GERMAN_QUOTATIONS) for text in tuning_texts]]

    def create_model(self) -> nn.Module:
        model = AutoModelForCausalLM.from_pretrained(self.model_name, dtype=torch.float32)
        embedding = model.get_input_embeddings().weight.detach()[self.vocabulary]
        model.resize_token_embeddings(len(embedding)).requires_grad_(False).weight.copy_(embedding)
        model.config.use_cache = False
        if self.uses_lora:
            return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        return model

    def get_learning_rate(self, step: int) -> float:
        return (1e-3 if self.uses_lora else 3e-4) * np.interp(step, [-1, 10, self.step_count], [0, 1, 0])

    def iter_batches(self, seed: int, withheld: str | None) -> Iterator[tuple[Tensor, list[str | None]]]:
        rng = np.random.default_rng(seed)
        groups = [group for group in self.training if group != withheld]
        while True:
            labels = [concept for concept in self.concepts if concept != withheld]
            rows = [self.training[label][rng.integers(self.labelled_count)] for label in labels]
            for group in rng.choice(groups, self.batch_size - len(labels)):
                rows.append(self.training[group][rng.integers(self.labelled_count, len(self.training[group]))])
            yield torch.stack(rows), labels + [None] * (self.batch_size - len(labels))

    def create_fitting_set(self, concept: str) -> tuple[Tensor, Tensor]:
        others = [rows[: self.labelled_count // 2] for group, rows in self.training.items() if group != concept]
        tokens = torch.cat([self.training[concept][: self.labelled_count], *others])
        return tokens, torch.arange(len(tokens)) < self.labelled_count

    def compute_loss(self, model: nn.Module, tokens: Tensor) -> Tensor:
        return F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
