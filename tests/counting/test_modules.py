import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedmlp
from fusedmlp.errors import InputError


def size(module):
    return sum(p.numel() for p in module.parameters())


def test_vgg16s_head_is_89_percent():
    channels = [3, 64, 64, 128, 128, 256, 256, 256, *[512] * 6]
    with torch.device("meta"):
        features = [nn.Conv2d(a, b, 3) for a, b in itertools.pairwise(channels)]
        head = [nn.Linear(a, b) for a, b in itertools.pairwise([512 * 7 * 7, 4096, 4096, 1000])]
    result = fusedmlp.count(nn.Sequential(*features, *head))
    assert (result.parameters, result.breakdown["dense"]) == (138_357_544, 123_642_856)
    assert str(result).splitlines()[0].split() == ["dense", "123,642,856", "89%"]


LAYERS = [
    ("dense", lambda n: nn.Linear(n, 3)),
    ("dense", lambda n: nn.Bilinear(n, 2, 3)),
    ("dense", lambda n: nn.MultiheadAttention(2 * n, 2, kdim=3)),
    ("dense", lambda n: parametrizations.weight_norm(nn.Linear(n, 3))),
    ("dense", lambda n: prune.random_unstructured(nn.Linear(n, 3), "weight", 0.5)),
    ("convolution", lambda n: nn.Conv1d(n, 2, 3, bias=False)),
    ("convolution", lambda n: nn.Conv3d(n, 2, 1)),
    ("convolution", lambda n: nn.ConvTranspose1d(n, 2, 3)),
    ("convolution", lambda n: nn.ConvTranspose3d(n, 2, 1)),
    ("convolution", lambda n: parametrizations.spectral_norm(nn.ConvTranspose2d(n, 2, 3))),
    ("embedding", lambda n: nn.Embedding(7, n)),
    ("embedding", lambda n: nn.EmbeddingBag(7, n)),
    ("other", lambda n: nn.BatchNorm1d(n)),
    ("other", lambda n: nn.LSTM(n, 2)),
    ("other", lambda n: nn.ParameterList([torch.zeros(n, 2)])),
    ("other", lambda n: nn.ReLU()),
]


@settings(max_examples=50)
@given(st.lists(st.tuples(st.sampled_from(LAYERS), st.integers(1, 5), st.booleans()), max_size=6))
def test_any_mix_of_layers(recipe):
    expected = {"dense": 0, "convolution": 0, "embedding": 0, "other": 0}
    model = nn.Sequential()
    for (kind, make), n, used_twice in recipe:
        layer = make(n)
        model.extend([layer, nn.Sequential(layer)] if used_twice else [layer])
        expected[kind] += size(layer)
    result = fusedmlp.count(model)
    assert (result.breakdown, result.parameters) == (expected, size(model))


@pytest.mark.parametrize(("kind", "make"), LAYERS)
def test_a_layer_on_its_own(kind, make):
    layer = make(4)
    assert fusedmlp.count(layer).breakdown[kind] == size(layer)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tied_output_is_an_embedding_even_when_declared_first(device):
    head, tokens = nn.Linear(4, 10, device=device), nn.Embedding(10, 4, device=device)
    head.weight = tokens.weight
    result = fusedmlp.count(nn.Sequential(head, tokens))
    assert [(part.kind, part.parameters, part.tied) for part in result.layers] == [
        ("dense", 10, 40),
        ("embedding", 40, 0),
    ]


def test_a_transposed_view_is_tied_but_slices_of_one_buffer_are_not():
    encoder, decoder = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)
    model = nn.Sequential(encoder, decoder)
    decoder.weight = nn.Parameter(encoder.weight.t())
    assert fusedmlp.count(model).parameters == 12
    nn.utils.vector_to_parameters(torch.zeros(24), model.parameters())
    assert fusedmlp.count(model).parameters == 24


def test_sparse_and_frozen_parameters_count():
    layer = nn.Linear(3, 3).requires_grad_(False)
    layer.weight = nn.Parameter(torch.eye(3).to_sparse())
    assert fusedmlp.count(layer).parameters == 12


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_module_keeps_its_kinds():
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Linear(2, 5))
    traced = torch.jit.trace(model, torch.zeros(1, 1, 4))
    assert fusedmlp.count(traced).breakdown == fusedmlp.count(model).breakdown


def test_errors_name_the_remedy():
    with pytest.raises(InputError, match=r"0\.weight has no size yet"):
        fusedmlp.count(nn.Sequential(nn.LazyLinear(3)))
    with pytest.raises(TypeError, match="Shape"):
        fusedmlp.count([2, 3])


@pytest.mark.filterwarnings("ignore")
def test_a_packed_module_is_refused():
    model = nn.Sequential(nn.Linear(8, 4))
    with pytest.raises(InputError, match="0 is quantised and packed"):
        fusedmlp.count(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}))
    model[0].weight = nn.Parameter(torch.zeros(16, 1, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(InputError, match=r"0\.weight is quantised and packed"):
        fusedmlp.count(model)


def test_weights_of_one_byte_count_without_their_scales():
    layer = nn.Linear(8, 4)
    del layer.weight
    layer.register_buffer("weight", torch.zeros(4, 8, dtype=torch.int8))
    layer.weight_scale = nn.Parameter(torch.ones(4))
    assert fusedmlp.count(layer).breakdown["dense"] == 36
