import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fusedmlp.latency.transformers import Network
from fusedmlp.shapes import Transformer

MODELS = [
    Transformer(2, 32, 50, 8),
    Transformer.of_family("llama", layers=3, width=48, vocabulary=50, heads=6, kv_heads=2),
    Transformer(1, 32, 50, heads=2, head_width=8, mlp_width=10),
]


@pytest.mark.parametrize("model", MODELS)
def test_the_timed_network_has_the_counted_parameters_and_flop(model):
    network = Network(model)
    assert sum(parameter.numel() for parameter in network.parameters()) == model.parameters
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 5, dtype=torch.long))
    counts = counter.get_flop_counts()["Global"]
    products = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert products == 5 * model.flop_per_token


@torch.no_grad()
def test_the_next_token_from_a_cache_is_the_last_of_the_sequence():
    network, tokens, caches = Network(MODELS[0]), torch.randint(50, (1, 6)), []

    def keep(_module, _inputs, output):
        _, keys, values = output[:, None].chunk(3, dim=-1)  # one head
        caches.append((keys.clone(), values.clone()))
        caches[-1][0][:, :, -1] = caches[-1][1][:, :, -1] = torch.nan

    hooks = [block.qkv.register_forward_hook(keep) for block in network.blocks]
    expected = network(tokens)[:, -1:]
    for hook in hooks:
        hook.remove()
    torch.testing.assert_close(network(tokens[:, -1:], caches), expected)
