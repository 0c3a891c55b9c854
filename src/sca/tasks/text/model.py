"""A causal Hugging Face model and its tokenizer: a pretrained one, whole or with LoRA, or a byte-level Llama."""

import threading
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from sca.anchoring.sites import find_sites
from sca.settings.errors import ScaError, prefix_errors
from sca.tasks.generic.model import PADDING, Batch, TaskModel
from sca.tasks.text.settings.recipe import LoraConfig, ModelConfig, Run
from sca.tasks.text.settings.sources import MISSING_EXTRA_MESSAGE

try:
    import peft
    import tokenizers
    import transformers
except ModuleNotFoundError:
    raise ScaError(MISSING_EXTRA_MESSAGE) from None

# By default these libraries' progress bars create a semaphore, which a worker process reports as leaked when it ends.
tqdm.set_lock(threading.RLock())

START_TOKEN = "<s>"
MAX_CHARACTERS_PER_TOKEN = 32  # a longer text than this times the window is cut before it is tokenized


def _create_llama(shape: ModelConfig, window: int) -> tuple[Any, Any]:
    """Return a new Llama, and a tokenizer with a token for each byte."""
    assert shape.width and shape.head_width
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), START_TOKEN]
    start_index = symbols.index(START_TOKEN)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{START_TOKEN} $A", special_tokens=[(START_TOKEN, start_index)]
    )
    config = transformers.LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.width // shape.head_width,
        max_position_embeddings=window,
        bos_token_id=start_index,
        eos_token_id=None,
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=START_TOKEN)
    return transformers.LlamaForCausalLM(config), tokenizer


@torch.no_grad()
def _check_causal(network: Any) -> None:
    """Raise for an encoder such as BERT, which loads as a causal model but would read its targets."""
    logits = network(torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits  # [2, token, vocabulary]
    if not torch.allclose(logits[0, 0], logits[1, 0], rtol=1e-4, atol=1e-4):
        raise ScaError(f"expected a causal model, but a {type(network).__name__} attends to later tokens.")


def _load_pretrained(settings: ModelConfig, window: int) -> tuple[Any, Any]:
    """Return the pretrained network in float32, and its tokenizer."""
    if not settings.pretrained:
        raise ScaError("a checkpoint does not store the path of its pretrained model, so that cannot be loaded.")
    transformers.logging.disable_progress_bar()
    options = {"revision": settings.commit, "trust_remote_code": False}
    try:
        network = transformers.AutoModelForCausalLM.from_pretrained(settings.pretrained, dtype=torch.float32, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.pretrained, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ScaError(f"{settings.pretrained} does not load as a causal language model: {reason}") from None
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ScaError(f"{settings.pretrained} has no tokenizer; save one there with `tokenizer.save_pretrained`.")
    _check_causal(network)
    max_length = getattr(network.config, "max_position_embeddings", window)
    if window > max_length:
        raise ScaError(f"it reads at most {max_length:,} tokens, and task.window is {window:,}; lower that.")
    return network, tokenizer


def _add_lora(network: Any, settings: LoraConfig) -> Any:
    """Add LoRA layers to `network` in place, freeze its other weights, and return the wrapper that can merge them."""
    targets = list(settings.target_modules) or "all-linear"
    config = peft.LoraConfig(r=settings.r, lora_alpha=settings.alpha, target_modules=targets)
    with prefix_errors("model.lora: "), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects that setting for GPT-2's layers
        return peft.get_peft_model(network, config)


class TextModel(TaskModel):
    """`network` is a `transformers` model. Slice 0 is its token embedding, and each later one a block's output."""

    first_position = 1  # the start token's state is the same for every text
    libraries = ("numpy", "transformers", "tokenizers", "peft")
    network: Any

    def __init__(self, run: Run) -> None:
        settings, window = run.recipe.model, run.recipe.task.window
        with prefix_errors("model.pretrained: "):
            network, tokenizer = (_load_pretrained if settings.pretrained_id else _create_llama)(settings, window)
        super().__init__(run, network, find_sites(network))
        self.tokenizer = tokenizer
        self.start_index = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if self.start_index is None:
            raise ScaError("model.pretrained: its tokenizer has no `bos_token` or `eos_token` to start a text with.")
        self.merge_lora = _add_lora(network, settings.lora).merge_and_unload if settings.lora else lambda: network

    def train(self, mode: bool = True) -> Self:
        """Keep dropout off, which would add noise to the differences between conditions at one seed."""
        return super().train(False)

    def encode(self, examples: pd.DataFrame, rng: np.random.Generator | None = None) -> Batch:
        """Return at most `task.window` tokens of each text, after a start token: its first, or a random span."""
        window = self.recipe.task.window
        fractions = rng.random((2, len(examples))) if rng else np.zeros((2, len(examples)))
        texts = [
            _select_span(text, MAX_CHARACTERS_PER_TOKEN * window, fraction)
            for text, fraction in zip(examples["text"], fractions[0], strict=True)
        ]
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        rows = [
            torch.tensor([self.start_index, *_select_span(tokens, window, fraction)])
            for tokens, fraction in zip(encoded["input_ids"], fractions[1], strict=True)
        ]
        tokens = pad_sequence(rows, batch_first=True, padding_value=PADDING).to(self.device)  # [B, 1 + T]
        return Batch(tokens[:, :-1].clamp(min=0), tokens[:, 1:])

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Padding comes last, so it needs no attention mask."""
        logits: Tensor = self.network(inputs, use_cache=False).logits
        return logits

    def run_sites(self, inputs: Tensor) -> None:
        """Skip the readout, which is half of a small model's work."""
        self.network.base_model(inputs, use_cache=False)


def _select_span(sequence: Any, length: int, fraction: float) -> Any:
    """Return at most `length` consecutive items. `fraction`, in [0, 1), selects among the possible starts."""
    start = int(fraction * max(1, len(sequence) - length + 1))
    return sequence[start : start + length]
