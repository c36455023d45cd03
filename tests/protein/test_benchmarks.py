import runpy

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("name", "last_figure"), [("batches", "ratio"), ("attention", "ratio"), ("datasets", "200"), ("splits", "memory")]
)
def test_quick_mode(name, last_figure, capsys):
    runpy.run_path(str(ROOT / "benchmarks" / f"protein_{name}.py"))["main"](["--quick"])
    assert last_figure in capsys.readouterr().out.splitlines()[-1]
