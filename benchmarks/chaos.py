"""Kill random training set-ups, and check that each still ends with the bits of its unbroken twin.

A seed decides the recipe (model, optimizers, schedule, precision, data, batch rule, packing, workers, EMA, evaluation,
and one process, DDP or FSDP2) and its kills (the signal, the victims and the moment). The job runs on the CPU: once
unbroken, and once killed and relaunched several times. The two must agree in the last and the best checkpoint, the live
weights, the logged metrics and the samples of every step. A process that loses its peer must end by itself, a stop
signal must lose no step, and no worker may outlive its job.

A failure prints the seed that repeats it, and the exit code is then 1.
"""

import gc
import hashlib
import itertools
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from chaos_job import import_libraries, mirror_of
from chaos_launch import MOMENTS, Failure, Kill, Launch, draw_kills, log_path, read_journal
from chaos_recipes import LAYOUTS, Recipe, draw_recipe
from reporting import fill_defaults, make_parser, positive, progress, report, run_script

from accel_trainer.checkpoint.store import checkpoints_by_step, read_state, select, verify
from accel_trainer.errors import CheckpointError
from accel_trainer.loop.throughput import Throughput
from accel_trainer.tracking.jsonl import read_metrics

KILLS_A_RECIPE = 5
COLUMNS = {
    "Layout": ("layout", ""),
    "Recipes": ("recipes", ""),
    "Bit-identical": ("identical", ""),
    "Kills": ("kills", ""),
    "With SIGKILL": ("sigkill", ""),
    **{moment.capitalize(): (moment, "") for moment in MOMENTS},
    "Left a checkpoint half written": ("half_written", ""),
}


def outcome(folder: Path, processes: int) -> dict[str, Any]:
    """What a finished run must have in common with its twin."""
    kept = checkpoints_by_step(folder / "checkpoints")
    if damage := [problem for path in kept.values() for problem in verify(path)]:
        raise Failure(f"a checkpoint is damaged: {damage}")
    state = read_state(kept[max(kept)])
    result: dict[str, Any] = {"step": state["step"], "best": state["standings"]["history"]}
    result |= {f"state of {name}": value for name, value in state["objects"].items()}
    for name, step in [("last", state["step"]), ("best", state["best_step"])]:
        for file in kept[step].glob("*.safetensors") if step in kept else ():
            result[f"{name} {file.name}"] = hashlib.sha256(file.read_bytes()).hexdigest()
    timings = Throughput.NAMES
    result["metrics"] = [{key: row[key] for key in row.keys() - timings} for row in read_metrics(folder)]
    for rank in range(processes):
        journal = read_journal(folder, rank)
        result[f"samples of rank {rank}"] = samples_trained(journal)
        result[f"live model of rank {rank}"] = journal[-1]
    return result


def samples_trained(journal: list[dict[str, Any]]) -> list[tuple[int, list[int]]]:
    """Each step's sample ids, without the steps that a resume took back."""
    steps: list[tuple[int, list[int]]] = []
    for entry in journal:
        if entry["event"] == "start":
            steps = [(step, ids) for step, ids in steps if step <= entry["step"]]
        elif entry["event"] == "step":
            steps.append((entry["step"], entry["ids"]))
    return steps


def differences(expected: Any, found: Any, path: str = "") -> list[str]:
    """For a list, only its first difference, from which the later ones usually follow."""
    if isinstance(expected, dict) and isinstance(found, dict):
        pairs = [(key, expected.get(key, "nothing"), found.get(key, "nothing")) for key in expected | found]
        return [line for key, a, b in pairs for line in differences(a, b, f"{path}/{key}")]
    if isinstance(expected, list) and isinstance(found, list):
        pairs = enumerate(itertools.zip_longest(expected, found, fillvalue="nothing"))
        return next(filter(None, (differences(a, b, f"{path}/{index}") for index, (a, b) in pairs)), [])
    return [] if expected == found else [f"{path[1:]}: {found!r:.200}, not {expected!r:.200}"]


class Trial:
    """One recipe: the unbroken twin, and the run that is killed."""

    def __init__(self, recipe: Recipe, scratch: Path) -> None:
        self.recipe, self.counts, self.history = recipe, Counter[str](), list[str]()
        self._scratch, self._launches = scratch, list[Launch]()
        self.folder = scratch / "unbroken"

    def run(self, kills: int) -> None:
        try:
            expected = self._finish()
            self.folder = self._scratch / "killed"
            for kill in draw_kills(self.recipe, expected["step"], kills):
                self._launch_and_kill(kill)
            if found := differences(expected, self._finish()):
                raise Failure("it ended differently from its twin:\n  " + "\n  ".join(found))
            for launch in self._launches:
                launch.require_no_workers_left()
        finally:
            for launch in self._launches:
                launch.end()

    def _launch(self, kill: Kill | None = None) -> Launch:
        self._launches.append(Launch(self.recipe, self.folder, kill))
        return self._launches[-1]

    def _finish(self) -> dict[str, Any]:
        if any(codes := self._launch().wait()):
            raise Failure(f"the {self.folder.name} run failed by itself, with exit codes {codes}")
        if self.recipe.storage != "disk":
            local, copied = (select(folder) / "manifest.json" for folder in (self.folder, mirror_of(self.folder)))
            if local.read_bytes() != copied.read_bytes():
                raise Failure(f"the mirror ends with {copied.parent}, which differs from {local.parent}")
        return outcome(self.folder, self.recipe.processes)

    def _launch_and_kill(self, kill: Kill) -> None:
        self.history.append(str(kill))
        earlier_drafts, launch = self._drafts(), self._launch(kill)
        codes, sent = launch.wait(), launch.signals_sent()
        self.history += [f"  sent {entry}" for entry in sent] + [f"  exit codes {codes}"]
        if not sent:
            raise Failure(f"a launch failed before it was killed, with exit codes {codes}")
        was_sigkill = sent[-1]["signal"] == "SIGKILL"
        self.counts.update(kills=1, sigkill=was_sigkill, half_written=bool(self._drafts() - earlier_drafts))
        self.counts[sent[0]["moment"]] += 1
        if not was_sigkill and sent[0]["phase"] == "training":
            self._require_clean_stop(kill, codes)
        if self.recipe.storage == "mirror only" and self.folder.exists():
            shutil.rmtree(self.folder)

    def _require_clean_stop(self, kill: Kill, codes: list[int]) -> None:
        if set(codes) != {128 + signal.Signals[kill.signal]}:
            raise Failure(f"{kill.signal} during training gave the exit codes {codes}")
        trained = samples_trained(read_journal(self.folder, 0))
        saved = max(checkpoints_by_step(self.folder / "checkpoints"), default=None)
        if trained and saved != trained[-1][0]:
            raise Failure(f"{kill.signal} stopped the run at step {trained[-1][0]}, but the last checkpoint is {saved}")

    def _drafts(self) -> set[Path]:
        return set(self.folder.glob("checkpoints/.checkpoint-*.draft-*"))


def try_recipe(recipe: Recipe, kills: int, scratch: Path) -> Counter[str]:
    import_libraries(recipe)
    gc.freeze()  # or each forked process would copy the imported modules' memory when it collects garbage
    trial = Trial(recipe, scratch)
    summary = f"seed {recipe.seed} ({recipe.layout}, {recipe.model}, {recipe.optimizer}, {recipe.data})"
    try:
        trial.run(kills)
    except (Failure, CheckpointError) as failure:
        output = log_path(trial.folder).read_text(errors="replace").splitlines()[-25:]
        progress("\n".join([f"{summary} FAILED: {failure}", str(recipe), *trial.history, "Last output:", *output]))
        progress(f"Repeat it with: python benchmarks/chaos.py --seed {recipe.seed} --kills {kills} --keep FOLDER\n")
    else:
        trial.counts["identical"] += 1
        progress(f"{summary}: bit-identical after {kills} kills")
    return trial.counts + Counter(recipes=1)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "chaos")
    parser.add_argument("--kills", type=positive, help=f"in all, {KILLS_A_RECIPE} for each recipe; default: 300")
    parser.add_argument("--seed", type=int, default=0, help="of the first recipe; the others count up from it")
    parser.add_argument("--keep", type=Path, help="keep the runs and their output in a new folder inside this one")
    options = parser.parse_args(argv)
    each = 2 if options.quick else KILLS_A_RECIPE
    fill_defaults(options, kills=each * len(LAYOUTS) if options.quick else 300, rounds=1)

    totals, failed = {layout: Counter[str]() for layout in LAYOUTS}, []
    for seed, done in enumerate(range(0, options.kills, each), options.seed):
        recipe, kills = draw_recipe(seed), min(each, options.kills - done)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            counts = try_recipe(recipe, kills, Path(tempfile.mkdtemp(prefix=f"{seed}-", dir=options.keep)).resolve())
        else:
            with tempfile.TemporaryDirectory() as scratch:
                counts = try_recipe(recipe, kills, Path(scratch).resolve())
        totals[recipe.layout] += counts
        failed += [] if counts["identical"] else [seed]
    keys = [key for key, _ in COLUMNS.values()]
    rows = [{key: counts[key] for key in keys} | {"layout": name} for name, counts in totals.items() if counts]
    report(options, rows, COLUMNS)
    if failed:
        raise SystemExit(f"These seeds failed: {', '.join(map(str, failed))}")


if __name__ == "__main__":
    run_script(main)
