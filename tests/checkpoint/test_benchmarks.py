import json
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT


def quick_rows(script):
    subprocess.run([sys.executable, ROOT / "benchmarks" / script, "--quick", "--out", "out.json"], check=True)
    return json.loads(Path("out.json").read_text())["rows"]


def test_the_stall_of_a_save_is_measured():
    assert [row["side"] for row in quick_rows("save_stall.py")] == ["one copy", "background save", "synchronous save"]
