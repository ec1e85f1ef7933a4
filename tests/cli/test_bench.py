import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fusedmlp.latency import ceilings, measure, opponents
from fusedmlp.latency.records import read_run, write_run
from fusedmlp.latency.variants import Variant
from fusedmlp.reports import bench_plot

SAMPLE = Path(__file__).parents[1] / "latency/samples/records-v1.json"
SMALL = ("--params", "2k", "--depths", "1,2,4", "--rows", "1,8")
PNG = b"\x89PNG"


@pytest.fixture
def drawing_bench(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("bench", "--device", "cpu", "--seconds", "1e-4", *arguments)


@pytest.fixture
def bench(drawing_bench, monkeypatch):
    """Without the plot, which takes longer than the rest."""
    monkeypatch.setattr(bench_plot, "draw", lambda run: None)
    return drawing_bench


def saved(suffix):
    return sorted(Path("results").glob(f"*{suffix}"))


def test_a_run_prints_a_table_and_a_verdict_and_saves_records_and_a_plot(drawing_bench):
    outcome = drawing_bench("--params", "2k", "--depths", "1,2,4,64", "--rows", "1,8")
    assert outcome.status == 0
    assert outcome.out.startswith("These are CPU figures.")
    assert "Depth 64 is left out: width 5 is under the minimum of 16." in outcome.out
    assert re.search(r"2-42-42-1 +1,975 +fused +torch +[\d.]+ [µm]s", outcome.out)
    for name in ("1 row, fused", "1 row, eager", "8 rows, fused", "8 rows, eager"):
        assert re.search(f"{name}: 2-.*-1 is fastest", outcome.out)
    (records,), (plot,) = saved(".json"), saved(".png")
    assert str(records) in outcome.out
    assert len(read_run(records).results) == 3 * 2 * 2
    assert plot.read_bytes().startswith(PNG)


def test_json_is_one_object_and_equals_the_saved_records(bench):
    document = json.loads(bench(*SMALL, "--json").out)
    assert document == json.loads(saved(".json")[0].read_text())
    assert document["environment"]["torch"] == torch.__version__
    assert {result["implementation"] for result in document["results"]} == {"fused", "eager"}
    for result in document["results"]:
        assert 1_800 < result["parameters"] <= 2_000
        assert (result["mode"], result["path"]) == ("inference", "torch")
        assert result["median_us"] > 0


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("4-16x2-2 [3,5] 4-16-16-2", [[4, 16, 16, 2], [3, 5]]),
        ("--params 1k --depths 2 --inputs 3 --outputs 2", [[3, 28, 28, 2]]),
        ("--params 2k --depths 2 --round-to 16", [[2, 42, 42, 1], [2, 32, 32, 1]]),
        ("--sweep depth --depths 2,1 --fixed-width 8", [[2, 8, 1], [2, 8, 8, 1]]),
        ("--sweep width --widths 64,65 --fixed-depth 1", [[2, 64, 1], [2, 65, 1]]),
        ("5-8-4-3 --sweep parameters --depths 1", [[5, 8, 4, 3], [5, 10, 3]]),
        ("5-8-4-3 --sweep parameters --depths 1 --params 200", [[5, 8, 4, 3], [5, 21, 3]]),
        ("5-8-4-3 --sweep depth --depths 1 --inputs 7", [[5, 8, 4, 3], [7, 64, 3]]),
        ("5-8x3-3 --sweep parameters --depths 1 --block residual", [[5, 8, 8, 8, 3]] * 2),
    ],
)
def test_the_options_choose_the_shapes(bench, arguments, sizes):
    results = json.loads(bench(*arguments.split(), "--rows", "2", "--json").out)["results"]
    assert [result["sizes"] for result in results[::2]] == sizes


def test_my_shape_is_timed_in_turns_with_its_family_and_ranked(bench, monkeypatch):
    heats, measure_cases = [], measure.measure_cases
    monkeypatch.setattr(
        measure,
        "measure_cases",
        lambda heat, *rest: heats.append(heat) or measure_cases(heat, *rest),
    )
    out = bench("5-32-16-3", "--sweep", "parameters", "--depths", "1,2", "--rows", "1").out
    assert list(map(len, heats)) == [3]
    assert re.search(r"Your 5-32-16-3, among those shapes:\n  1 row, fused: ranks \d of 3", out)


@pytest.mark.parametrize("sweep", ["parameters", "shapes"])
@pytest.mark.parametrize("median", [0.98, 31.2, 999.0, 14_000.0])
def test_an_axis_does_not_stretch_a_small_gap_or_repeat_a_tick(monkeypatch, sweep, median):
    run = read_run(SAMPLE)
    results = [
        replace(run.results[0], sweep=sweep, sizes=sizes, median_us=us, p25_us=us, p75_us=us)
        for sizes, us in (((2, 9, 1), median), ((2, 3, 3, 1), 1.01 * median))
    ]
    monkeypatch.setattr(bench_plot, "finish", lambda figure, _: figure.axes[0])
    axes = bench_plot.draw(replace(run, results=results[: 1 if sweep == "shapes" else 2]))
    axis = axes.xaxis if sweep == "shapes" else axes.yaxis
    low, high = axis.get_view_interval()
    labels = [tick.get_text() for tick in axis.get_ticklabels()]
    shown = [
        text for text, at in zip(labels, axis.get_ticklocs(), strict=True) if low <= at <= high
    ]
    assert high / low > 1.99
    assert len(set(shown)) == len(shown) > 1


def test_training_shows_peak_memory(bench):
    outcome = bench("4-16-2", "--rows", "64", "--mode", "training", "--dtype", "bf16")
    assert re.search(r"training, bfloat16\n.*peak memory\n.*\n.* [\d.]+ kB", outcome.out)
    assert all(line.startswith("Timing: ") for line in outcome.err.splitlines())


@pytest.mark.parametrize(("mode", "activation"), [("eikonal", "softplus"), ("pinn", "tanh")])
def test_losses_on_derivatives_get_a_smooth_activation(bench, mode, activation):
    outcome = bench("2-8x2-1", "--rows", "16", "--mode", mode)
    assert outcome.status == 0
    assert f"Given shapes: {mode}, float32, {activation}\n" in outcome.out
    (records,) = saved(".json")
    assert json.loads(records.read_text())["format_version"] == 2
    assert {(r.mode, r.error) for r in read_run(records).results} == {(mode, None)}


def test_residual_networks_share_a_budget_with_their_norms_counted(bench):
    outcome = bench("--block", "residual", "--params", "2k", "--depths", "1,2,8", "--rows", "4")
    assert outcome.status == 0
    assert "Depth 8 is left out: width 10 is under the minimum of 16." in outcome.out
    assert re.search(r"2-29×3-1 \(1 block\) +1,915 +fused", outcome.out)
    assert re.search(r"2-20×5-1 \(2 blocks\) +1,841 +fused", outcome.out)
    assert json.loads(saved(".json")[0].read_text())["format_version"] == 2


def test_a_checkpoint_stands_for_its_shape(bench):
    layers = torch.nn.Linear(3, 24), torch.nn.LeakyReLU(), torch.nn.Linear(24, 2)
    torch.save(torch.nn.Sequential(*layers).state_dict(), "model.pt")
    document = json.loads(
        bench("model.pt", "--rows", "2", "--activation", "LeakyReLU", "--json").out
    )
    assert document["format_version"] == 1
    assert [(r["sizes"], r["activation"]) for r in document["results"]] == [
        ([3, 24, 2], "leaky_relu")
    ] * 2


def test_a_tilde_in_out_is_the_home_folder(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert bench("2-1", "--rows", "1", "--out=~/x").status == 0
    assert [path.parent for path in tmp_path.rglob("*.json")] == [tmp_path / "home/x"]


@pytest.mark.parametrize("blank", ["", " "])
def test_redraw_takes_an_empty_error_for_none(bench, cli, blank):
    document = json.loads(SAMPLE.read_text())
    for result in document["results"]:
        result["error"] = result["error"] or blank
    Path("blank.json").write_text(json.dumps(document))
    assert cli("bench", "--redraw", "blank.json") == cli("bench", "--redraw", SAMPLE)
    document["results"][0]["median_us"] = None
    Path("blank.json").write_text(json.dumps(document))
    outcome = cli("bench", "--redraw", "blank.json")
    assert outcome.status == 2 and "neither an error nor" in outcome.err


def test_a_plot_that_cannot_be_written_leaves_the_records_and_no_empty_file(bench, monkeypatch):
    def full(path, content):
        if content == PNG:
            raise OSError(28, "No space left on device", str(path))

    monkeypatch.setattr(bench_plot, "draw", lambda run: PNG)
    monkeypatch.setattr("fusedmlp.files.write_atomically", full)
    outcome = bench("2-1", "--rows", "1")
    assert outcome.status == 1 and ".png: No space left" in outcome.err
    assert saved("") == saved(".json") and read_run(saved(".json")[0]).complete


def test_baselines_show_ceilings_and_survive_a_missing_compiler(bench, monkeypatch):
    def no_compiler(*arguments, **options):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", no_compiler)
    monkeypatch.setattr(ceilings, "_MATRIX_SIDES", (64,))
    monkeypatch.setitem(ceilings._COPY_BYTES, "cpu", 2**20)
    outcome = bench("4-16-2", "--rows", "64", "--baselines")
    assert outcome.status == 0
    assert "Ceilings in float32: a large matrix product" in outcome.out
    assert re.search(r"frozen +torch .*% +[\d.]+%", outcome.out)
    assert "compile-autotune: failed: RuntimeError: No working C++ compiler" in outcome.out


def test_out_of_memory_is_reported_in_its_row(bench):
    outcome = bench("4-16-2", "--rows", "1,2^46")
    assert outcome.status == 0
    assert re.search(r"70,368,744,177,664 +4-16-2 +114 +fused +out of memory", outcome.out)
    assert [r.error is None for r in read_run(saved(".json")[0]).results] == [1, 1, 0, 0]
    assert bench("4-16-2", "--rows", "2^46").status == 1


def test_a_wrong_fused_result_fails_the_command_after_saving(bench, monkeypatch):
    def wrong(workload):
        return Variant("triton", workload.steps(lambda x: -workload.model(x), ()))

    monkeypatch.setitem(opponents.BUILDERS, "fused", wrong)
    outcome = bench("4-16-2", "--rows", "8")
    assert outcome.status == 1
    assert "error: fused 4-16-2 at 8 rows: wrong output" in outcome.err
    assert read_run(saved(".json")[0]).results[1].median_us > 0


def test_ctrl_c_keeps_what_was_measured(bench, cli, monkeypatch):
    def interrupted(cases, *arguments):
        if cases[0].rows == 8:
            raise KeyboardInterrupt
        return measure_cases(cases, *arguments)

    measure_cases = measure.measure_cases
    monkeypatch.setattr(measure, "measure_cases", interrupted)
    outcome = bench(*SMALL)
    (records,) = saved(".json")
    assert outcome.status == 130
    assert str(records) in outcome.err
    assert [result.rows for result in read_run(records).results] == [1] * 6
    assert "cut short" in cli("bench", "--redraw", records).out


def test_no_run_overwrites_another(bench):
    for _ in range(3):
        bench("2-1", "--rows", "1")
    assert len(saved(".json")) == 3


def test_redraw_plots_every_kind_of_sweep_from_records_alone(cli, tmp_path):
    run = read_run(SAMPLE)
    at_one_row = [result for result in run.results if result.rows == 1]
    real = [replace(r, sweep="real", source="$a_{$ [b]") for r in at_one_row[:2]]
    widths = [replace(result, sweep="width") for result in at_one_row]
    write_run(tmp_path / "all.json", replace(run, results=(*at_one_row, *real, *widths)))
    (tmp_path / "all.png").write_text("mine")
    outcome = cli("bench", "--redraw", tmp_path / "all.json", "--out", tmp_path)
    assert run.environment.hardware in outcome.out
    assert "$a_{$ [b]: 2-499-1" in outcome.out
    assert (tmp_path / "all.png").read_text() == "mine"
    assert (tmp_path / "all-2.png").read_bytes().startswith(PNG)


def test_a_narrow_terminal_loses_no_digits(bench, cli, monkeypatch):
    wide = cli("bench", "--redraw", SAMPLE).out
    monkeypatch.setenv("COLUMNS", "40")
    assert cli("bench", "--redraw", SAMPLE).out.split() == wide.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("32-x-4", "cannot read the shape '32-x-4'"),
        ("--params 10", "the smallest workable budget is 65"),
        ("--params lots", "is not a number"),
        ("--rows 0", "is zero"),
        ("--depths 1,-2", "is negative"),
        ("--sweep depth --depths 1M", "a depth must be at most 10,000"),
        ("--device cuda:99", "cuda:99 is not available"),
        ("--device tpu", "use cpu, cuda or cuda:N"),
        ("--dtype int8", "use float32, float16 or bfloat16"),
        ("--mode fast", "use inference, training, eikonal or pinn"),
        ("--activation swish", "unknown activation 'swish': use relu,"),
        ("--sweep real --activation tanh", "--activation would have no effect"),
        ("--block residual 4-16-16-2", "is no residual network"),
        ("--block residual --sweep real", "does not go with"),
        ("--block residual --params 100", "the smallest workable budget is 641"),
        ("--block residual --sweep depth --depths 5000", "blocks must be at most 4,999"),
        ("absent.pt", "absent.pt"),
        ("--sweep height", "unknown sweep"),
        ("--seconds nan", "--seconds must be above 0"),
        ("4-16-2 --params 20k", "--params would have no effect"),
        ("--widths 64", "it belongs to --sweep width"),
        ("--out taken", "it is a file"),
        ("--out taken/below", "cannot write to the folder"),
        ("--redraw taken", "takes only --out and --json"),
    ],
)
def test_bad_input_gets_one_line(bench, arguments, cause):
    Path("taken").write_text("")
    outcome = bench(*arguments.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
    assert not saved(".json")
