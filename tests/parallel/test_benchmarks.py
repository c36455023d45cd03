"""The memory benchmarks in their quick mode."""

import json
from pathlib import Path

from tests.support.processes import run_processes
from tests.test_benchmarks import quick


def test_the_simulation_gives_each_rank_a_smaller_share_as_ranks_are_added():
    run_processes(quick, "fake_ranks", "--tokens", "16", count=1, timeout=300)  # it makes process groups
    few, many = json.loads(Path("result.json").read_text())["rows"]
    assert (few["ranks"], many["ranks"]) == (64, 512)
    assert few["state_gb"] > many["state_gb"] >= 16 * many["parameters"] / 512 / 1e9
    assert many["peak_gb"] > many["activations_gb"] > 0


def test_the_memory_benchmark_goes_through_every_stage():
    rows = quick("large_model", "--processes", "2")["rows"]
    assert len(rows) == 7 and all(row["extra_mb"] >= 0 for row in rows)
    assert rows[0]["kept_mb"] == rows[0]["model_mb"] / 2
