import json

import pytest

from fusedmlp.latency import transformers
from fusedmlp.timing import time_calls

SMALL = "--vocab 8192 --positions 128"
LLAMA = "--layers 32 --width 4096 --vocab 128,256 --heads 32 --kv-heads 8 --mlp-width 14336"


@pytest.fixture
def transformer(cli):
    return lambda line: cli("transformer", *line.split())


@pytest.mark.parametrize(
    ("line", "parameters"),
    [
        ("GPT-2 XL", 1_557_611_200),
        ("--layers 12 --width 768 --vocab 50257 --positions 1024", 124_439_808),
        ("--layers 12 --width 768 --vocab 30522 --positions 512 --family bert", 109_482_240),
        (f"{LLAMA} --family llama --positions 0", 8_030_261_248),
        ("gpt2 --layers 24 --width 1024 --heads 16", 354_823_168),
        ("gpt2 --untied", 124_439_808 + 50_257 * 768),
        ("gpt2 --gated", 124_439_808 + 12 * 1024),  # the same matrices, and 16d/3 biases for 4d
    ],
)
def test_exact_counts(transformer, line, parameters):
    assert json.loads(transformer(f"{line} --json").out)["parameters"] == parameters


def test_a_model_is_set_beside_the_published_ones(transformer):
    out = transformer(f"--layers 1 --width 256 {SMALL}").out
    assert "Exact count: 2,920,192" in out
    assert "12·L·d²: 786,432 (27% of that), or 2,916,352 with the embeddings" in out
    assert "256; the published models lie between 33 and 156" in out
    rows = {line.split()[0]: line.split() for line in out.splitlines() if line}
    assert rows["→"][-1] == "73%"
    assert rows["gpt3-175b"][-4:] == ["about", "175B", "all", "0.4%"]


def test_no_arguments_lists_the_published_models(transformer):
    assert "405,853,388,800" in transformer("").out
    assert len(json.loads(transformer("--json").out)["published"]) == 12


def test_a_config_file_or_its_folder(cli, tmp_path):
    sizes = {"n_layer": 6, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    for path in (tmp_path, tmp_path / "config.json"):
        assert "Exact count: 81,912,576" in cli("transformer", path).out
    assert "use `fusedmlp transformer`" in cli("count", tmp_path / "config.json").err


def test_equal_size_shapes_warn_when_totals_differ(transformer):
    out = transformer(f"--params 800k {SMALL}").out
    shares = [line.split()[-3] for line in out.splitlines() if " × " in line and "%" in line]
    assert shares == ["73%", "64%", "58%", "47%", "40%"]
    assert "Warning: the totals differ by 2.2×" in out
    assert "Warning" not in transformer("--params 800k --vocab 256").out


def test_a_depth_that_was_asked_for_is_not_dropped_silently(transformer):
    line = f"--params 800k {SMALL} --depths 4,64"
    assert "too narrow: depth 64" in transformer(line).out
    document = json.loads(transformer(f"{line} --multiple 16 --json").out)
    assert [(shape["layers"], shape["width"]) for shape in document["shapes"]] == [
        (4, 128),
        (64, 32),
    ]


def test_a_mixture_of_experts_shows_what_is_active(transformer):
    out = transformer("DeepSeek-V3").out
    assert "Exact count: 671,026,404,352" in out
    assert "Active for a token: 37,552,282,624 (6%)" in out


def test_measure_times_every_shape(transformer, monkeypatch):
    monkeypatch.setattr(transformers, "time_calls", lambda *given: time_calls(*given[:2], 0.001))
    line = "--params 100k --vocab 16 --positions 8 --depths 1,2 --measure"
    document = json.loads(transformer(f"{line} --json").out)
    times = document["measured"]["times"]
    assert document["measured"]["context"] == 8
    assert [one["width"] for one in times] == [one["width"] for one in document["shapes"]]
    assert all(one["next_token_us"] > 0 < one["sequence_us"] for one in times)
    assert "2 layers take" in transformer(line).out
    assert "8,192 tied tokens" in transformer("--params 100k --depths 2 --measure --context 2").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gpt5", "one of bert-base"),
        ("VGG-16", "fusedmlp count"),
        ("absent.json", "No such file"),
        ("some-org/some-model", "hub model"),
        ("--layers 2", "--width and --vocab"),
        ("--layers 0 --width 8 --vocab 8", "number of layers '0' is zero"),
        ("gpt2 --family llama", "not both"),
        ("--layers 2 --width 8 --vocab 8 --family t5", "choose gpt2, bert, llama"),
        ("--params 1k --vocab 8", "about 49,152"),
        ("--params 1M --vocab 8 --width 64", "leave out --width"),
        ("deepseek-v3 --layers 2", "options cannot change"),
        ("--measure", "needs a model or a budget"),
        ("gpt2 --context 8", "go with --measure"),
        ("gpt2 --measure --context 2048", "past the model's 1,024 positions"),
        ("llama3.1-405b --measure", "GB free"),
        ("bert --measure", "generate tokens"),
        ("gpt2 --depths 4", "go with a budget"),
    ],
)
def test_errors_say_what_to_give(transformer, line, cause):
    outcome = transformer(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
