from pathlib import Path


def test_runs_on_tiny_widths(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import inference
    from benchmarks.__main__ import parse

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
