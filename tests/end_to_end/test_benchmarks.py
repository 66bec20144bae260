import json

import pytest

from benchmarks import inference, scoring, widths
from benchmarks.__main__ import SUITES, main, parse


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_explains_itself(suite, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([suite, "--help"])
    assert "--json" in capsys.readouterr().out


def test_a_suite_prints_a_table_writes_json_and_resumes(tmp_path, capsys):
    command = f"scale --shape small --layers 2 --jobs svd-llm --samples 2 --length 16 --work {tmp_path}"
    cases = []
    for _ in range(2):
        assert main(command.split()) == 0
        assert "| svd-llm | 2 |" in capsys.readouterr().out
        cases += json.loads((tmp_path / "scale.json").read_text())["cases"].values()
    first, again = cases
    assert first == again
    assert 0 < sum(first["stages"].values()) < first["process_seconds"]
    assert 0 < first["statistics"] < first["store"] < first["host_peak"]


def test_both_sides_of_scoring_do_the_same_work(llama):
    scores = scoring.measure(str(llama), 3, 16, 1, "cpu")["perplexity"]
    assert scores["streamed"] == pytest.approx(scores["resident"], rel=1e-4)


def test_inference_runs_on_tiny_widths():
    shape = ["--device", "cpu", "--width", "128", "--prompt", "4", "--new", "2", "--batches", "2"]
    settings = inference.settings_of(parse(["inference", *shape, "--engines", "stock", "--repeats", "1"])[2])
    models = [("dense", "ordinary"), ("pivot", "ordinary"), ("pivot", "v"), ("pivot", "kv")]
    rows = [row for model in models for row in inference.measure_model(settings, *model)["rows"]]
    dense, ordinary, v, kv = rows
    assert dense["cache_bytes"] == ordinary["cache_bytes"] > v["cache_bytes"] > kv["cache_bytes"]
    assert kv["weight_bytes"] < kv["peak_bytes"] < dense["peak_bytes"]
    cells = [line["Cache, MB"] for line in inference.table([inference.Row(**row) for row in rows])]
    assert "×" not in cells[0]
    assert cells[1].endswith("(1.00×)")


def test_widths_counts_the_bytes_that_widening_adds():
    options = parse(["widths", "--device", "cpu", "--shape", "small", "--new", "2", "--repeats", "1"])[2]
    (result,) = widths.measure(widths.settings_of(options) | {"bits": [5], "batches": [2]})["widths"]
    row = widths.table_row(result)
    assert 16 * row["On disk, × dense"] == pytest.approx(5.375, rel=0.01)
    assert 9 < 16 * row["In memory, × dense"] < 11  # with the index of a tiny head's layout
