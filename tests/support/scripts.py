import runpy
import sys
from unittest import mock

from tests.support.processes import ROOT


def run_script(path, *args):
    """Run one of the project's scripts in this process, which has already paid for importing torch."""
    script = ROOT / path
    with (
        mock.patch.object(sys, "argv", [str(script), *map(str, args)]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        runpy.run_path(str(script), run_name="__main__")
