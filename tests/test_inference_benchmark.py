import json
import runpy
from pathlib import Path


def test_runs_on_tiny_widths(capsys):
    main = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "inference.py"))["main"]
    shape = ["--device", "cpu", "--width", "128", "--prompt", "4", "--new", "2", "--batches", "2"]
    main([*shape, "--forms", "pivot", "--engines", "stock", "--repeats", "1", "--json"])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["cache"] for row in rows] == ["ordinary", "ordinary", "v", "kv"]
    dense, ordinary, v, kv = rows
    assert dense["cache_bytes"] == ordinary["cache_bytes"] > v["cache_bytes"] > kv["cache_bytes"]
    assert kv["weight_bytes"] < kv["peak_bytes"] < dense["peak_bytes"]
