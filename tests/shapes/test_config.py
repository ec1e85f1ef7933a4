import json
import sys

import pytest

from fusedmlp.errors import InputError
from fusedmlp.shapes import read_config

GPT2 = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_head": 12,
    "n_inner": None,
    "n_layer": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
}
BERT = {
    "model_type": "bert",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "vocab_size": 30522,
}
ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1, "vocab_size": 50265}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        raw = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "config.json").write_bytes(raw)
        return read_config(tmp_path)

    return write_and_read


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (GPT2, 124_439_808),
        (GPT2 | {"n_embd": 768.0}, 124_439_808),
        (GPT2 | {"tie_word_embeddings": False}, 124_439_808 + 50257 * 768),
        (GPT2 | {"n_inner": 3071}, 124_439_808 - 12 * (2 * 768 + 1)),
        (BERT, 109_482_240),
        (BERT | ROBERTA | {"model_type": "roberta"}, 124_645_632),
        (LLAMA, 8_030_261_248),
        (LLAMA | {"architectures": ["LLaMAForCausalLM"]}, 8_030_261_248),
        (BERT | {"architectures": ["BertForMaskedLM"]}, 109_482_240),
        (LLAMA | {"tie_word_embeddings": True}, 8_030_261_248 - 128256 * 4096),
        (LLAMA | {"head_dim": 64}, 8_030_261_248 - 32 * 4096 * (4096 + 1024)),
        (LLAMA | {"attention_bias": True}, 8_030_261_248 + 32 * 2 * (4096 + 1024)),
        (LLAMA | {"mlp_bias": True}, 8_030_261_248 + 32 * (2 * 14336 + 4096)),
        (LLAMA | {"model_type": "mistral", "vocab_size": 32000}, 7_241_732_096),
    ],
)
def test_counts(read, config, parameters):
    assert read(config).parameters == parameters


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(read, encoding):
    text = json.dumps(GPT2 | {"label": "café"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read(text.encode(encoding)).parameters == 124_439_808


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{\n"a": 1,\n}', "not valid JSON at line"),
        (b"[" * 100_000, "too deep"),
        (b"@\0\0\0\0\0\0\0{}", "for a checkpoint"),
        ([GPT2], "one JSON object"),
        (GPT2 | {"model_type": None}, "no .model_type"),
        (LLAMA | {"model_type": "mixtral"}, "'mixtral' needs transformers: pip install"),
        (LLAMA | {"architectures": ["LlamaModel"]}, "'LlamaModel' needs transformers"),
        (LLAMA | {"architectures": "LlamaModel"}, "must be a list"),
        (GPT2 | {"n_layer": None}, '"n_layer" is missing'),
        (GPT2 | {"n_layer": "12"}, '"n_layer" must be a whole number'),
        (GPT2 | {"n_layer": 0}, "at least 1"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (BERT | {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        (LLAMA | {"tie_word_embeddings": "false"}, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_counted_exactly_is_refused(read, monkeypatch, content, cause):
    monkeypatch.setitem(sys.modules, "transformers", None)  # as if it were not installed
    with pytest.raises(InputError, match=f"config.json: .*{cause}"):
        read(content)
