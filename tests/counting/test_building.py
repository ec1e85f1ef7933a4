import json
import socket

import pytest

from fusedmlp.errors import InputError
from fusedmlp.shapes import published_model, read_config


def config(kind, layers, width, mlp, heads, kv_heads, tokens, tied, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": tokens,
        "tie_word_embeddings": tied,
        **more,
    }


QWEN = config("qwen2", 24, 896, 4864, 14, 2, 151936, True)
MISTRAL = config("mistral", 32, 4096, 14336, 32, 8, 32000, False, id2label={"0": "score"})
MIXTRAL = config("mixtral", 32, 4096, 14336, 32, 8, 32000, False, num_local_experts=8)


@pytest.fixture
def read(tmp_path, monkeypatch):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)

    def write_and_read(content):
        (tmp_path / "config.json").write_text(json.dumps(content))
        return read_config(tmp_path)

    yield write_and_read
    assert not attempts


@pytest.mark.parametrize(
    ("content", "parameters"),
    [
        (QWEN, 494_032_768),
        (QWEN | {"quantization_config": {"quant_method": "gptq", "bits": 4}}, 494_032_768),
        (QWEN | {"attn_implementation": "some-org/some-kernel"}, 494_032_768),
        (config("qwen3", 28, 1024, 3072, 16, 8, 151936, True, head_dim=128), 596_049_920),
        (config("gemma2", 26, 2304, 9216, 8, 4, 256000, True, head_dim=256), 2_614_341_888),
        (config("phi3", 32, 3072, 8192, 32, 32, 32064, False), 3_821_079_552),
        (MISTRAL | {"architectures": ["MistralModel"]}, 7_110_660_096),
        (MISTRAL | {"architectures": ["MistralForSequenceClassification"]}, 7_110_664_192),
    ],
)
def test_counts(read, content, parameters):
    model = read(content)
    assert model.parameters == model.active_parameters == parameters


def test_a_token_uses_two_of_mixtrals_eight_experts(read):
    model = read(MIXTRAL)
    assert (model.parameters, model.experts, model.experts_per_token) == (46_702_792_704, 8, 2)
    assert model.parameters - model.active_parameters == 32 * 6 * 3 * 4096 * 14336


def test_the_published_deepseek_is_what_transformers_builds(read):
    assert read({"model_type": "deepseek_v3"}) == published_model("deepseek-v3").model


@pytest.mark.parametrize(
    "content",
    [
        MISTRAL,
        config("llama", 2, 64, 96, 4, 2, 50, True, attention_bias=True, head_dim=8),
        {"model_type": "gpt2", "n_layer": 2, "n_embd": 48, "n_positions": 9, "vocab_size": 50},
    ],
)
def test_building_agrees_with_the_formulas(read, content):
    from fusedmlp.counting.building import build_and_count

    built, formula = build_and_count(content), read(content)
    for name in ("attention", "mlp", "embedding", "other", "flop_per_token", "aspect_ratio"):
        assert getattr(built, name) == getattr(formula, name)


def test_what_is_not_known_is_not_guessed(read, cli, tmp_path):
    assert read({"model_type": "albert"}).flop_per_token is None  # one layer, used twelve times
    assert read({"model_type": "switch_transformers"}).active_parameters is None
    assert "Active for a token: not known" in cli("transformer", tmp_path).out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}, "own code is never run"),
        (QWEN | {"architectures": ["OwnForCausalLM"]}, "no architecture 'OwnForCausalLM'"),
        (QWEN | {"architectures": ["pipeline"]}, "no architecture"),
        (QWEN | {"num_hidden_layers": 10**9}, "past the limit"),
        (QWEN | {"hidden_size": "wide"}, "cannot build.*hidden_size"),
        ({"model_type": "resnet"}, "no single depth and width"),
    ],
)
def test_refusals(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)
