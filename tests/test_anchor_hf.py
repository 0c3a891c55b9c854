"""`sca.Anchor` with PyTorch's and Hugging Face's training features, on a GPT-2 and a Llama; and the examples."""

from importlib import import_module

import pandas as pd
import pytest
import torch
from support import ROOT

import sca

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("transformers")
TOKENS = torch.randint(1, 32, (8, 6), generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(8) % 2 == 0


@pytest.fixture(params=["gpt2", "llama"])
def family(request):
    return request.param


def create_anchored_model(family, **options):
    torch.manual_seed(0)
    common_config = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common_config
        )
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, **common_config)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which cannot be compiled
    blocks = "transformer.h" if family == "gpt2" else "model.layers"
    return model, sca.Anchor(model, [f"{blocks}.0", f"{blocks}.1"], ["c"], **{"pull": 1, "repel": 1} | options)


def compute_gradient(model, anchor, microbatches=(slice(None),), wrapped_model=None, step_count=2):
    """Return the last step's gradient. The anchor's loss is 0 in the first, before it has measured the task's."""
    forward = model if wrapped_model is None else wrapped_model
    for _ in range(step_count):
        model.zero_grad()
        for rows in microbatches:
            loss = forward(TOKENS[rows], labels=TOKENS[rows], use_cache=False).loss
            if anchor:
                loss = loss + anchor.loss(LABELS[rows])
            (loss / len(microbatches)).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def compute_relative_error(a, b):
    return (a - b).norm() / b.norm()


def test_autocast_checkpointing_and_accumulation_give_the_plain_loops_gradient(family):
    plain = compute_gradient(*create_anchored_model(family))
    assert compute_relative_error(compute_gradient(create_anchored_model(family)[0], None), plain) > 0.3
    with torch.autocast("cpu", torch.bfloat16):
        assert 0 < compute_relative_error(compute_gradient(*create_anchored_model(family)), plain) < 0.1
    for reentrant in (False, True):
        model, anchor = create_anchored_model(family)
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
        assert compute_relative_error(compute_gradient(model, anchor), plain) < 1e-5
    halves = slice(0, 4), slice(4, 8)
    unsplit, split = create_anchored_model(family), create_anchored_model(family)
    compute_gradient(*unsplit)
    compute_gradient(*split, halves)
    assert split[1].state_dict()["unit"] == pytest.approx(
        unsplit[1].state_dict()["unit"], rel=0.25
    )  # and not half of it
    fixed = compute_gradient(*create_anchored_model(family, balance=False, position_tau=1))
    assert (
        compute_relative_error(
            compute_gradient(*create_anchored_model(family, balance=False, position_tau=1), halves), fixed
        )
        < 1e-5
    )


def test_a_compiled_model_trains_and_edits_as_the_uncompiled_one(family):
    model, anchor = create_anchored_model(family)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert (
        compute_relative_error(
            compute_gradient(model, anchor, wrapped_model=compiled), compute_gradient(*create_anchored_model(family))
        )
        < 1e-4
    )
    with torch.no_grad(), anchor.edit():
        torch.testing.assert_close(compiled(TOKENS, use_cache=False).logits, model(TOKENS).logits, atol=1e-4, rtol=0)


def test_generating_with_a_cache_keeps_the_edit(family):
    model, anchor = create_anchored_model(family)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with anchor.edit():
        generated = model.eval().generate(TOKENS, **options)
        expected = model(generated.sequences).logits[:, 5:-1]
    torch.testing.assert_close(torch.stack(generated.logits, 1), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(model(generated.sequences).logits[:, 5:-1], expected, atol=1e-2)


def test_the_trainer_anchors_and_resumes(family):
    data = [{"input_ids": row, "labels": row, "concept_labels": i == 0} for i, row in enumerate(TOKENS)]
    alignments = []
    for resume_path in (None, "out/checkpoint-8"):
        model, anchor = create_anchored_model(family)
        settings = {"max_steps": 16, "save_steps": 8, "learning_rate": 0.02, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=3, use_cpu=True, disable_tqdm=True, **settings
        )
        trainer = sca.AnchorTrainer(model, arguments, train_dataset=data, anchor=anchor, labelled=torch.arange(8) == 0)
        trainer.train(resume_path)
        model(TOKENS)
        alignments.append(anchor.alignment().detach())
    assert (alignments[0][:, 0].mean((1, 2)) - alignments[0][:, 1:].mean((1, 2, 3))).max() > 0.5
    torch.testing.assert_close(*alignments, atol=1e-4, rtol=0)
    plain = transformers.Trainer(model, arguments)
    assert trainer.evaluate(data)["eval_loss"] == plain.evaluate(data)["eval_loss"]


def test_a_baked_model_needs_no_sca_and_is_the_edit_after_every_write(family):
    model, anchor = create_anchored_model(family)
    suffixes = ("wte", "wpe", "c_proj", "embed_tokens", "o_proj", "down_proj")
    writers = [name for name, _ in model.named_modules() if name.endswith(suffixes)]
    with sca.Anchor(model, writers, "c").edit():
        expected = model.eval()(TOKENS).logits
    anchor.bake("c")
    model.save_pretrained("baked")
    plain = transformers.AutoModelForCausalLM.from_pretrained("baked")
    output = plain(TOKENS, output_hidden_states=True)
    torch.testing.assert_close(output.logits, expected, atol=1e-5, rtol=0)
    assert all((h[..., 0] == 0).all() for h in output.hidden_states[:-1])


def test_the_autoencoder_example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    table = pd.concat(map(import_module("autoencoder").train_and_measure, range(3)))
    rise = table.groupby("colour")["rise"].median()
    assert rise["red"] > max(0.1, rise.drop("red").max())
