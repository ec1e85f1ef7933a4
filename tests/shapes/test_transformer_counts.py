import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fusedmlp.errors import InputError
from fusedmlp.shapes import Transformer, equal_size_transformers, published_model


def size(*modules):
    return sum(p.numel() for p in nn.ModuleList(modules).parameters())


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("BERT Base", 109_482_240),
        ("BERT Large", 335_141_888),
        ("GPT-2 Small", 124_439_808),
        ("gpt2", 124_439_808),
        ("GPT-2 Medium", 354_823_168),
        ("gpt2_large", 774_030_080),
        ("GPT-2 XL", 1_557_611_200),
        ("Llama 3 8B", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("Llama 3.1 405B", 405_853_388_800),
    ],
)
def test_published_counts(name, parameters):
    entry = published_model(name)
    assert (entry.model.parameters, entry.exact) == (parameters, True)


@pytest.mark.parametrize(("name", "billions"), [("GPT-3 175B", 175), ("PaLM 540B", 540)])
def test_models_known_only_from_papers_are_marked(name, billions):
    entry = published_model(name)
    assert (round(entry.model.parameters / 1e9), entry.exact) == (billions, False)


@settings(max_examples=25)
@given(*[st.integers(1, 6)] * 5)
def test_gpt2_design_equals_pytorchs_encoder_layers(layers, heads, head_width, mlp, vocabulary):
    width = heads * head_width
    blocks = [nn.TransformerEncoderLayer(width, heads, mlp) for _ in range(layers)]
    ends = [nn.Embedding(vocabulary, width), nn.Embedding(9, width), nn.LayerNorm(width)]
    model = Transformer(layers, width, vocabulary, 9, heads=heads, mlp_width=mlp)
    assert model.parameters == size(*blocks, *ends)


@settings(max_examples=40)
@given(st.tuples(*[st.integers(1, 5)] * 5), st.tuples(*[st.booleans()] * 4))
def test_llama_design_equals_real_modules(sizes, flags):
    width, kv_heads, group, head_width, mlp = sizes
    gated, tied, attention_bias, mlp_bias = flags
    queries, keys = kv_heads * group * head_width, kv_heads * head_width
    projections = [(width, queries), (width, keys), (width, keys), (queries, width)]
    block = [nn.Linear(a, b, attention_bias) for a, b in projections]
    block += [nn.Linear(width, mlp, mlp_bias) for _ in range(1 + gated)]
    block += [nn.Linear(mlp, width, mlp_bias), nn.RMSNorm(width), nn.RMSNorm(width)]
    tokens, head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
    head.weight = tokens.weight if tied else nn.Parameter(torch.zeros(11, width))
    model = Transformer(
        3,
        width,
        11,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_width=head_width,
        mlp_width=mlp,
        gated=gated,
        tied=tied,
        attention_bias=attention_bias,
        mlp_bias=mlp_bias,
        norm_bias=False,
    )
    assert model.parameters == 3 * size(*block) + size(tokens, head, nn.RMSNorm(width))


def test_reference_equal_size_shapes():
    models = equal_size_transformers(786_432, Transformer(1, 1, 8192, 128))
    assert [(m.layers, m.width, m.rule_of_thumb, m.matrices + m.embedding) for m in models] == [
        (1, 256, 786_432, 2_916_352),
        (2, 192, 884_736, 2_482_176),
        (4, 128, 786_432, 1_851_392),
        (8, 96, 884_736, 1_683_456),
        (16, 64, 786_432, 1_318_912),
    ]


@settings(max_examples=40)
@given(st.integers(20_000, 400_000), st.integers(1, 4), st.booleans())
def test_equal_size_width_equals_brute_force(budget, layers, gated):
    like = Transformer(1, 8, 100, heads=4, kv_heads=1, gated=gated)
    trials = [dataclasses.replace(like, layers=layers, width=w) for w in range(8, 300, 8)]
    expected = min(trials, key=lambda model: abs(model.matrices - budget))
    assert equal_size_transformers(budget, like, [layers], multiple=8) == (expected,)


def test_a_models_own_budget_gives_it_back():
    llama = published_model("llama3-8b").model
    (found,) = equal_size_transformers(llama.matrices, llama, [32])
    assert (found.width, found.parameters) == (4096, llama.parameters)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"heads": 5}, "does not split"),
        ({"heads": 8, "kv_heads": 3}, "evenly"),
        ({"kv_heads": 2}, "number of heads"),
        ({"positions": -1}, "positions must be at least 0"),
        ({"mlp_width": 2.5}, "whole number"),
    ],
)
def test_impossible_designs(fields, cause):
    with pytest.raises(InputError, match=cause):
        Transformer(2, 64, 100, **fields)
