import json
from pathlib import Path

import pytest

from fusedmlp.errors import InputError
from fusedmlp.latency.records import FORMAT_VERSION, read_run, write_run

# Written by `fusedmlp bench` in the release that introduced each version. Never edit them.
SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "records-v1.json"


def test_the_stored_sample_of_version_1_opens():
    run = read_run(SAMPLE)
    first, last = run.results[0], run.results[-1]
    assert (run.environment.device, run.environment.threads, run.complete) == ("cpu", 1, True)
    assert (first.sizes, first.parameters, first.rows) == ((2, 499, 1), 1997, 1)
    assert (first.implementation, first.mode, first.dtype) == ("fused", "inference", "float32")
    assert first.median_us == json.loads(SAMPLE.read_text())["results"][0]["median_us"]
    assert last.out_of_memory
    assert last.median_us is None


def test_every_version_has_a_sample_that_survives_a_round_trip(tmp_path):
    for version in range(1, FORMAT_VERSION + 1):
        run = read_run(SAMPLES / f"records-v{version}.json")
        write_run(tmp_path / "again.json", run)
        assert read_run(tmp_path / "again.json") == run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_output_redirected_on_windows_opens(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert read_run(tmp_path / "saved.json") == read_run(SAMPLE)


def edited(tmp_path, edit):
    document = json.loads(SAMPLE.read_text())
    edit(document)
    (tmp_path / "edited.json").write_text(json.dumps(document))
    return tmp_path / "edited.json"


def test_notes_that_a_user_added_are_ignored(tmp_path):
    assert read_run(edited(tmp_path, lambda d: d.update(note="quiet"))) == read_run(SAMPLE)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d.update(format_version=FORMAT_VERSION + 1), "upgrade fusedmlp"),
        (lambda d: d.pop("format"), "not written by"),
        (lambda d: d.update(environment=None), "environment must be an object"),
        (lambda d: d.update(results={}), "results must be a list"),
        (lambda d: d["results"][1].pop("rows"), r"results\[1\].rows is missing"),
        (lambda d: d["results"][0].update(mode="Inference"), "mode must be one of"),
        (lambda d: d["results"][0].update(rows=1.5), "rows must be a whole number"),
        (lambda d: d["results"][0].update(sizes=[2]), "at least the inputs and the outputs"),
        (lambda d: d["results"][0].update(median_us="12,5"), "median_us must be a number"),
        (lambda d: d["results"][0].update(median_us=float("nan")), "median_us must be a number"),
        (lambda d: d["results"][0].update(median_us=-1), "median_us must be a number"),
        (lambda d: d["results"][0].update(median_us=None), "neither an error nor"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        read_run(edited(tmp_path, edit))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (SAMPLE.read_bytes()[:900], "not valid JSON at line"),
        (b"\x89PNG\r\n\x1a\n\xff", "not JSON text"),
        (b"[1, 2]", "not written by"),
    ],
    ids=["empty", "cut", "picture", "list"],
)
def test_another_kind_of_file_is_refused(tmp_path, content, cause):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_run(tmp_path / "other")
