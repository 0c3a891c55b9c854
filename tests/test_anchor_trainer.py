"""`sca.Anchor` with pretrained models, PEFT, T5 and TRL, all tiny."""

import copy
import json

import pytest
import torch

import sca

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.xdist_group("transformers")
TOKENS = torch.randint(3, 32, (8, 6), generator=torch.Generator().manual_seed(0))
NAMES = ["c", None, "other", "other"] * 2


def create_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def create_arguments(arguments_class=transformers.TrainingArguments, **settings):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 8, "logging_steps": 1, "save_strategy": "no"}
    return arguments_class("out", use_cpu=True, bf16=False, disable_tqdm=True, **defaults | settings)


def train(model, anchor, labels=NAMES, columns=None, **settings):
    rows = [
        {"input_ids": row, "labels": row, "concept_labels": label} | (columns or {})
        for row, label in zip(TOKENS.tolist(), labels, strict=True)
    ]
    trainer = sca.AnchorTrainer(model, create_arguments(**settings), train_dataset=rows, anchor=anchor)
    trainer.train()
    return trainer


def flatten_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_a_pretrained_model_trains_with_lora_and_its_edit_bakes_saves_and_loads():
    create_llama().save_pretrained("base")
    config = transformers.AutoConfig.from_pretrained("base")
    untrained = transformers.AutoModelForCausalLM.from_config(config)
    assert sca.Anchor(untrained, concepts="c").options.direction_init == "axis"

    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    anchor = sca.Anchor(model, concepts="c")
    assert anchor.options.direction_init == "mean_difference"
    trainer = train(model, anchor, learning_rate=0.01)
    logs = trainer.state.log_history[-2]
    assert logs["anchor/c/labelled_count"] == 8 and logs["anchor/edited_loss"] > 0 and logs["anchor/c/alignment"] > 0.05
    json.dumps(anchor.get_metrics(), allow_nan=False)
    trainer.save_model("adapter")
    with anchor.edit():
        edited = model.eval()(TOKENS).logits
    with pytest.raises(sca.ScaError, match="merge_and_unload"):
        anchor.bake()

    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    merged = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload()
    loaded = sca.Anchor.load(merged, "adapter")
    assert loaded.sites == ["model.embed_tokens", "model.layers.0", "model.layers.1"]
    with loaded.edit():
        torch.testing.assert_close(merged(TOKENS).logits, edited, atol=1e-4, rtol=0)
    writers = sca.Anchor(merged, ["**.embed_tokens", "**.o_proj", "**.down_proj"], "c")
    with writers.edit(direction=anchor.directions):
        expected = merged(TOKENS).logits

    merged = model.merge_and_unload()
    anchor.bake()
    merged.save_pretrained("baked")
    plain = transformers.AutoModelForCausalLM.from_pretrained("baked")
    torch.testing.assert_close(plain(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sites", "writers"), [("**.gate_proj", None), ("model.layers.*", ["**.o_proj", "**.down_proj"])]
)
def test_a_bake_that_would_leave_the_concept_is_refused_and_changes_nothing(sites, writers):
    model = create_llama()
    expected = flatten_weights(model)
    with pytest.raises(sca.ScaError, match="would still be"):
        sca.Anchor(model, sites, "c").bake(writers=writers)
    assert torch.equal(flatten_weights(model), expected) and model.config.tie_word_embeddings


def test_the_trainer_refuses_a_run_without_a_label():
    model = create_llama()
    with pytest.raises(sca.ScaError, match="no example had the label 'C' in 1 calls"):
        train(model, sca.Anchor(model, concepts="C"))


def test_the_trainer_with_absolute_weights_trains_alike_in_accumulated_parts():
    weights = []
    for part_count in (1, 4):
        model = create_llama()
        anchor = sca.Anchor(model, concepts="c", balance=False, pull=1, repel=1, position_tau=1, edit_aware=None)
        batching = {"per_device_train_batch_size": 8 // part_count, "gradient_accumulation_steps": part_count}
        train(model, anchor, optim="sgd", learning_rate=0.1, max_steps=2, **batching)
        weights.append(flatten_weights(model))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(("sites", "token_count"), [(None, 4), ("encoder.block.*", 6)])
def test_t5_is_anchored_in_its_decoder_or_its_encoder(sites, token_count):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, dropout_rate=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    anchor = sca.Anchor(model, sites, "c")
    columns = {"attention_mask": [1] * 5 + [0], "labels": [5, 6, 7, -100]}
    train(model, anchor, ["c"] * 8, columns, max_steps=1)
    assert anchor.alignment().shape == (len(anchor.sites), 8, token_count, 1)
    expected = max(anchor.alignment_at(site)[:, :-1].mean().item() for site in anchor.options.pulled)
    assert anchor.get_metrics()["anchor/c/alignment"] == pytest.approx(expected, abs=1e-6)


def test_sft_trains_the_same_weights_with_and_without_packing():
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))

    class SFTAnchorTrainer(sca.AnchorTrainer, trl.SFTTrainer): ...

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(32)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="2", pad_token="1")
    texts = [" ".join(map(str, row[: 3 + index % 4])) + " " for index, row in enumerate(TOKENS.tolist())]
    dataset = datasets.Dataset.from_dict({"text": texts, "concept_labels": NAMES})
    results = []
    for settings in ({}, {"packing": True}, {"packing": True, "packing_strategy": "wrapped"}):
        model = create_llama()
        edit_aware = {"batch_fraction": 1, "start_fraction": 0}
        anchor = sca.Anchor(model, concepts="c", pull=1, edit_aware=edit_aware)
        arguments = create_arguments(
            trl.SFTConfig, max_steps=2, max_length=16, optim="sgd", learning_rate=0.1, **settings
        )
        SFTAnchorTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, anchor=anchor).train()
        results.append((flatten_weights(model), anchor.get_metrics()))
    torch.testing.assert_close(results[0], results[1], atol=1e-4, rtol=0)
    assert results[0][1]["anchor/c/labelled_count"] == 4 <= results[2][1]["anchor/c/labelled_count"]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
def test_an_edit_of_the_prompt_leaves_the_generated_tokens_unedited(options):
    model = create_llama().eval()
    anchor = sca.Anchor(model, concepts="c")
    mask = torch.arange(9).expand(8, 9) < 6
    options = options | {"output_logits": True, "return_dict_in_generate": True}
    with anchor.edit(mask=mask[:, :6]):
        generated = model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3, **options)
    assert anchor.alignment()[:, :, -1].abs().min() > 0
    with anchor.edit(mask=mask):
        expected = model(generated.sequences).logits[:, 5:-1]
    if "num_beams" in options:
        torch.testing.assert_close(generated.logits[0][::2], expected[:, 0], atol=1e-4, rtol=0)
    else:
        torch.testing.assert_close(torch.stack(generated.logits, 1), expected, atol=1e-4, rtol=0)


def test_the_report_leaves_out_what_the_attention_mask_does():
    model = create_llama()
    anchor = sca.Anchor(model, concepts="c")

    def compute_loss(tokens):
        return model(tokens, attention_mask=tokens > 0, labels=tokens.where(tokens > 0, -100)).loss

    groups = {"c": torch.nn.functional.pad(TOKENS, (0, 20)), "rest": TOKENS}
    table = anchor.report(groups, compute_loss, doses=[1], other_axes=1, control_model=copy.deepcopy(model)).table
    assert table["alpha"].std() < 1e-6 and (table["pre_edit_loss_increase"] == 0).all()
