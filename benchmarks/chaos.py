"""Kill training with SIGKILL over and over, and check that every run still ends with the bits of an unbroken one.

The job has dropout, a collator that draws from Python, NumPy and torch, an EMA, evaluations and rotation. It runs on
the CPU, as one process and as two. Kills alternate between a random moment, start-up and resume included, and a moment
when a checkpoint is being written. Of two processes, one or both are killed; a survivor has to end by itself.
The exit code is 1 if any run ends differently.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from reporting import fill_defaults, make_parser, positive, progress, report, run_script
from torch import nn

from accel_trainer import EMA, Trainer, set_seed
from accel_trainer.checkpoint.store import list_checkpoints, read_state, verify
from accel_trainer.tracking.jsonl import read_metrics

KILLS_A_RUN = 5
PATIENCE_SECONDS = 120
COLUMNS = {
    "Processes": ("processes", ""),
    "Kills": ("kills", ""),
    "Left a checkpoint half written": ("during_saves", ""),
    "Runs": ("runs", ""),
    "Bit-identical": ("identical", ""),
}

# Forking from a server that has done the imports makes a launch take a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")


class Regressor(Trainer):
    def compute_loss(self, batch):
        return nn.functional.mse_loss(self.model(batch["x"]), batch["y"])


def noisy_collate(samples):
    x, y = (torch.stack(column) for column in zip(*samples, strict=True))
    return {"x": x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand()), "y": y}


def train(folder: Path, steps: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    with folder.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    set_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.Dropout(0.2), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 1))
    data = [(x, x.sin().sum(0, keepdim=True)) for x in torch.randn(130, 16)]
    config = {
        "run": {"dir": str(folder)},
        "train": {"max_steps": steps},
        "data": {"batch_size": 12, "micro_batch_size": 4},
        "eval": {"every_steps": 7},
        "checkpoint": {"every_steps": 5, "keep_last": 1, "keep_best": 1},
        "log": {"every_steps": 3},
    }
    Regressor(model, data[:110], data[110:], config=config, collate_fn=noisy_collate, callbacks=[EMA(0.9)]).fit()


def launch(folder: Path, steps: int, count: int) -> list:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for rank in range(count):
        environment = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
        if count > 1:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
            environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        processes.append(CONTEXT.Process(target=train, args=(folder, steps, environment)))
        processes[-1].start()
    return processes


def finish(processes: list, folder: Path, killed: bool = False) -> None:
    for process in processes:
        process.join(PATIENCE_SECONDS)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    if None in codes or (any(codes) and not killed):
        raise SystemExit(f"a launch hung or failed, with exit codes {codes}:\n{folder.with_suffix('.log').read_text()}")


def drafts(folder: Path) -> set[Path]:
    return set(folder.glob("checkpoints/.checkpoint-*.draft-*"))


def launch_and_kill(folder: Path, steps: int, count: int, delay: float, in_save: bool, rng: random.Random) -> str:
    """What happened: "finished" before the kill, "killed", or "killed in a save"."""
    stale, processes = drafts(folder), launch(folder, steps, count)
    processes[0].join(delay)
    while in_save and processes[0].is_alive() and not drafts(folder) - stale:
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.01))
    # Until the processes have met, a survivor would wait for the other's first word; a launcher ends that wait.
    alone = rng.random() < 0.5 and bool(drafts(folder) - stale)
    victims = [rng.choice(processes)] if alone else processes
    for victim in victims:
        victim.kill()
    for victim in victims:
        victim.join()
    killed = any(victim.exitcode == -signal.SIGKILL for victim in victims)
    if any(victim.exitcode not in (0, -signal.SIGKILL) for victim in victims[:1]):
        killed = False  # it failed by itself, which `finish` reports
    finish(processes, folder, killed)
    return "finished" if not killed else "killed in a save" if drafts(folder) - stale else "killed"


def outcome(folder: Path) -> dict:
    """The last and the best checkpoint's tensors, the counters, and every logged loss."""
    kept = list_checkpoints(folder / "checkpoints")
    state = read_state(kept[-1])
    return {
        "damage": [problem for path in kept for problem in verify(path)],
        "tensors": {
            f"{path.name}/{file.name}": hashlib.sha256(file.read_bytes()).hexdigest()
            for path in kept
            if path == kept[-1] or path.name == f"checkpoint-{state['best_step']}"
            for file in path.glob("*.safetensors")
        },
        "counters": [
            state["standings"]["history"],
            state["objects"]["data"],
            state["objects"]["state"]["state"]["samples_seen"],
        ],
        "losses": [(row["step"], row["split"], row["loss"]) for row in read_metrics(folder) if "loss" in row],
    }


def torment(scratch: Path, count: int, kills: int, steps: int, rng: random.Random) -> dict:
    unbroken = scratch / f"unbroken-{count}"
    start = time.perf_counter()
    finish(launch(unbroken, steps, count), unbroken)
    seconds, expected = time.perf_counter() - start, outcome(unbroken)
    row = {"processes": count, "kills": 0, "during_saves": 0, "runs": 0, "identical": 0}
    for number in itertools.count():
        folder = scratch / f"killed-{count}-{number}"
        for _ in range(min(KILLS_A_RUN, kills - row["kills"])):
            result = launch_and_kill(folder, steps, count, rng.uniform(0, seconds / 2), row["kills"] % 2 == 0, rng)
            if result == "finished":
                seconds *= 0.8  # the unbroken run may have met a busier machine
                break
            row["kills"] += 1
            row["during_saves"] += result == "killed in a save"
        finish(launch(folder, steps, count), folder)
        differences = [key for key, value in outcome(folder).items() if value != expected[key]] + expected["damage"]
        row["runs"] += 1
        row["identical"] += not differences
        progress(json.dumps(row) + (f" differs in {differences}" if differences else ""))
        if row["kills"] == kills:
            break
    return row


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "chaos")
    parser.add_argument("--kills", type=positive, help="in all, half for each process count; default: 100")
    parser.add_argument("--steps", type=positive, help="the length of a run; default: 120")
    parser.add_argument("--seed", type=int, default=0, help="for the moments and the victims")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, kills=2, steps=20)
    fill_defaults(options, kills=100, steps=120, rounds=1)
    CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "accel_trainer.trainer"])
    rng, shares = random.Random(options.seed), {1: options.kills // 2, 2: options.kills - options.kills // 2}
    with tempfile.TemporaryDirectory() as scratch:
        finish(launch(Path(scratch, "warm-up"), 1, 1), Path(scratch, "warm-up"))  # starts the server
        rows = [torment(Path(scratch), count, kills, options.steps, rng) for count, kills in shares.items()]
    report(options, rows, COLUMNS)
    if any(row["identical"] != row["runs"] for row in rows):
        raise SystemExit("some runs did not end as the unbroken one did")


if __name__ == "__main__":
    run_script(main)
