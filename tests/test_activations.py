"""`run_with_cache` and `run_with_hooks`, on a trained model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from torch.testing import assert_close

import sca
from sca.tasks.colour.model.backends.dispatch import get_cpu_backend
from sca.tasks.colour.model.ngpt import NGPT


@pytest.fixture
def model():
    return sca.load(ROOT / "tests/trained/hinge.safetensors")


@pytest.fixture
def contexts(model):
    return sca.sample(model.task, 4, seed=0)


def test_the_logits_are_those_of_the_fused_backend(model, contexts):
    backend = get_cpu_backend(model.shape)
    fused = NGPT(backend, model.levels, *model.to_checkpoint().to_tensors())
    logits, _ = model.run_with_cache(contexts)
    assert backend.name == "numba"
    assert_close(logits, fused(contexts.tokens.view(2, -1)).view_as(logits), atol=2e-4, rtol=0)  # two lines a row


def test_the_activations_follow_from_the_named_weights(model, contexts):
    _, cache = model.run_with_cache(contexts)
    block = model.blocks[1]
    named = {name.rpartition("hook_")[2]: value for name, value in cache.items() if name.startswith("blocks.1.")}
    for name in "qkv":
        weight = getattr(block.attn, f"W_{name.upper()}")
        assert_close(named[name], torch.einsum("btd,hde->bthe", named["resid_pre"], weight))
    assert_close(named["pattern"], named["attn_scores"].softmax(-1).tril())
    assert_close(named["z"], torch.einsum("bhqk,bkhe->bqhe", named["pattern"], named["v"]))
    assert_close(named["result"], torch.einsum("bthe,hed->bthd", named["z"], block.attn.W_O))
    assert_close(named["attn_out"], named["result"].sum(2))
    assert_close(named["pre"], block.mlp.s_u * named["resid_mid"] @ block.mlp.W_in)
    assert_close(named["mlp_out"], F.gelu(named["pre"], approximate="tanh") @ block.mlp.W_out)
    assert_close(cache["hook_embed"], F.normalize(model.W_E[contexts.tokens], dim=-1))
    _, edited = model.edited().run_with_cache(contexts, "blocks.1.hook_resid_post")
    assert list(edited) == ["blocks.1.hook_resid_post"]
    assert_close(edited["blocks.1.hook_resid_post"], model.stream(contexts, dose=1)[:, 2])


def test_a_hook_can_patch_every_activation(model, contexts):
    logits, cache = model.run_with_cache(contexts)
    for name in cache:
        patched = model.run_with_hooks(contexts, [(name, lambda x, hook: cache[hook.name].roll(1, 0))])
        assert (patched - logits).abs().max() > 0.01, name


def test_zeroing_a_head_in_place_equals_zeroing_its_weights(model, contexts):
    def ablate_head(x, hook):
        x[:, :, 1] = 0

    names = [f"blocks.0.attn.hook_{name}" for name in ("v", "z", "result")]
    ablated = [model.run_with_hooks(contexts, [(name, ablate_head)]) for name in names]
    ablated[0].sum().backward()
    assert model.embedding.weight.grad.any()
    with torch.no_grad():
        model.blocks[0].attn.W_O[1] = 0
    for logits in ablated:
        assert_close(logits, model(contexts.tokens), atol=1e-4, rtol=0)


def test_an_invalid_hook_is_refused_and_leaves_the_model_unchanged(model, contexts):
    expected = model.predict(contexts)
    with pytest.raises(sca.ScaError, match="Did you mean 'blocks.1.attn.hook_pattern'"):
        model.run_with_cache(contexts, "blocks.1.attn.hook_patern")
    with pytest.raises(sca.ScaError, match="hook_z must return None or a tensor"):
        model.run_with_hooks(contexts, [("blocks.1.attn.hook_z", lambda z, hook: z[0])])
    np.testing.assert_array_equal(model.predict(contexts), expected)
    model.to_checkpoint()  # raises if a hook or a replaced function remains
