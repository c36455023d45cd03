"""A few of the random set-ups that `benchmarks/chaos.py` kills, and that it notices a resume which goes wrong."""

import contextlib
import importlib
import io
import json
import sys
from pathlib import Path

from accel_trainer import EMA
from accel_trainer.data.training import TrainingData
from tests.support.processes import ROOT, run_processes


def module(name):
    """The scripts import their neighbours by bare name."""
    if str(ROOT / "benchmarks") not in sys.path:
        sys.path.append(str(ROOT / "benchmarks"))
    return importlib.import_module(name)


def run_chaos(arguments, with_faults=False):
    """In a process of its own, since the script forks and pytest's process has threads."""
    if with_faults:
        EMA.load_state_dict = TrainingData.load_state_dict = lambda self, state: None
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            module("chaos").main([*arguments.split(), "--out", "result.json"])
        except SystemExit as stop:
            print(stop, file=sys.stderr)
    return json.loads(Path("result.json").read_text())["rows"], printed.getvalue()


def test_killed_runs_end_as_their_unbroken_twins():
    [(rows, printed)] = run_processes(run_chaos, "--quick --seed 4", count=1, timeout=280)
    counts = [(row["layout"], row["kills"], row["identical"]) for row in rows]
    assert counts == [("one process", 2, 1), ("DDP", 2, 1), ("FSDP2", 2, 1)], printed


def test_a_wrong_resume_is_reported_with_the_seed_that_repeats_it():
    [([row], printed)] = run_processes(run_chaos, "--seed 36 --kills 2", True, count=1, timeout=280)
    assert (row["recipes"], row["identical"]) == (1, 0)
    for expected in ["ema.safetensors", "samples of rank 0", "--seed 36 --kills 2", "These seeds failed: 36"]:
        assert expected in printed


def test_the_default_run_draws_every_kind_of_recipe_and_kill():
    kinds, launch = module("chaos_recipes"), module("chaos_launch")
    recipes = [kinds.draw_recipe(seed) for seed in range(60)]
    assert {recipe.layout for recipe in recipes} == set(kinds.LAYOUTS)
    assert {recipe.model for recipe in recipes} == set(kinds.MODELS)
    assert {recipe.optimizer for recipe in recipes} == set(kinds.OPTIMIZERS)
    assert {recipe.scheduler for recipe in recipes} == {None, *kinds.OWN_SCHEDULERS}
    assert {recipe.data for recipe in recipes} == {*kinds.DATASETS, *kinds.STREAMS, *kinds.MIXTURES}
    assert {recipe.storage for recipe in recipes} == set(kinds.STORAGES)
    kills = [kill for recipe in recipes for kill in launch.draw_kills(recipe, steps=15, count=5)]
    assert {kill.moment for kill in kills} == set(launch.MOMENTS)
    assert {kill.signal for kill in kills} == {"SIGKILL", "SIGTERM", "SIGINT", "SIGUSR1"}
    assert launch.draw_kills(kinds.draw_recipe(0), steps=15, count=2) == kills[:2]
