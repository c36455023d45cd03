"""Launching a recipe's job and killing it, for `chaos.py`.

A process of the job sends the signal itself, after a drawn amount of progress: an event, such as the third file
operation of a save, and then a number of function calls. So a kill can land between any two calls, and lands in the
same place however busy the machine is, but for the race between training and the thread that writes a checkpoint.
"""

import hashlib
import json
import multiprocessing.connection
import os
import random
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from chaos_job import build_trainer
from chaos_recipes import Recipe

from accel_trainer import Callback

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.fsdp import turn_on_fsdp2  # Accelerate would ignore FSDP on a CPU

PATIENCE_SECONDS = 180  # only a hang takes this long
MOMENTS = ("start-up", "step", "between steps", "evaluation", "save", "shutdown")
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.truncate", "shutil.rmtree"}
_FORK = multiprocessing.get_context("fork")


class Failure(Exception):
    """The job has broken a promise."""


@dataclass(frozen=True)
class Kill:
    signal: str
    moment: str
    step: int  # events count once this many steps are done
    events: int  # this many of the moment's events pass
    calls: int  # and then this many function calls
    sender: int  # the rank whose progress counts
    victims: tuple[int, ...]
    with_workers: bool  # as from a terminal or a scheduler, which signal the whole process group
    sigkill_after: int | None  # further calls until the grace period is over


def draw_kills(recipe: Recipe, steps: int, count: int) -> list[Kill]:
    """Spread over a run of so many steps. The first ones are the same for any `count`."""
    rng, kills, step = random.Random(f"{recipe.seed}/kills"), [], 0
    for _ in range(count):
        moment = rng.choices(MOMENTS[:-1], [2, 2, 1, 2 if recipe.eval_sets else 0, 4])[0]
        if moment != "start-up":
            step += rng.randint(1, max(steps // 3, 1))
            moment = "shutdown" if step > steps else moment
        name = rng.choice(["SIGKILL"] * 5 + ["SIGTERM", "SIGTERM", "SIGINT", "SIGUSR1"])
        uses_files = moment == "start-up" or (moment == "save" and recipe.layout != "FSDP2")
        kills.append(
            Kill(
                signal=name,
                moment=moment,
                step=0 if moment in ("start-up", "shutdown") else step,
                events=rng.randrange({"start-up": 25, "save": 14, "evaluation": 2}.get(moment, 1)),
                calls=int((60 if moment == "save" else 3000) ** rng.random()),
                sender=0 if uses_files else rng.randrange(recipe.processes),
                victims=(0,) if recipe.processes == 1 else rng.choice([(0,), (1,), (0, 1)]),
                with_workers=rng.random() < 0.5,
                sigkill_after=rng.randrange(20_000) if name == "SIGTERM" and rng.random() < 0.5 else None,
            )
        )
    return kills


class Observer(Callback):
    """Inside the job: writes a journal of what this process does, and sends the kill when its moment has come."""

    def __init__(self, folder: Path, rank: int, kill: Kill | None, pids: Any) -> None:
        self._journal = os.open(journal_path(folder, rank), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._folder, self._pids, self._pid = str(folder), pids, os.getpid()
        self._kill = kill if kill is not None and kill.sender == rank else None
        self._phase, self._step, self._moment = "start-up", 0, "start-up"
        self._events = self._calls = 0
        self._unsent: list[str] = []
        self._lock = threading.RLock()
        if self._kill is not None:
            self._events, self._calls = self._kill.events, self._kill.calls
            self._unsent = [self._kill.signal] + ["SIGKILL"] * (self._kill.sigkill_after is not None)
            sys.addaudithook(self._on_audit_event)

    def on_fit_start(self, trainer):
        self._step = trainer.state.step
        self._write(event="start", step=self._step)
        self._last_chance("start-up")
        self._phase = "training"

    def on_step_end(self, trainer):
        self._step = trainer.state.step
        self._write(event="step", step=self._step, ids=trainer.ids_in_step)
        self.notify("between steps")

    def on_fit_end(self, trainer):
        self._phase = "shutdown"
        self.notify("shutdown")

    def after_fit(self, trainer) -> None:
        self._write(event="end", weights=_checksum(trainer.unwrapped_model), state=trainer.state.state_dict())

    def at_exit(self) -> None:
        """A kill whose moment never came is sent now."""
        self._moment = "shutdown"
        while self._unsent:
            self._send()

    def notify(self, moment: str) -> None:
        kill = self._kill
        if kill is None or moment != kill.moment or self._step < kill.step or os.getpid() != self._pid:
            return
        if self._phase == "start-up" and moment != "start-up":  # a trial pass, such as for micro_batch_size=auto
            return
        self._events -= 1
        if self._events < 0 and self._unsent:  # again at later events, since a save's thread may end first
            self._moment = moment
            sys.setprofile(self._on_call)

    def _last_chance(self, moment: str) -> None:
        if self._kill is not None and self._kill.moment == moment:
            self._events = min(self._events, 0)
            self.notify(moment)

    def _on_audit_event(self, event: str, arguments: tuple) -> None:
        if event in _FILE_EVENTS and str(arguments[0]).startswith(self._folder):
            if self._phase == "start-up":
                self.notify("start-up")
            elif "checkpoints" in str(arguments[0]):
                self.notify("save")

    def _on_call(self, frame: Any, event: str, argument: Any) -> None:
        if not self._unsent or os.getpid() != self._pid:  # a loader worker inherits the hook
            sys.setprofile(None)
        elif event in ("call", "c_call"):
            self._calls -= 1
            if self._calls <= 0:
                self._send(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

    def _send(self, place: str = "") -> None:
        with self._lock:
            if not self._unsent:
                return
            name, self._calls = self._unsent.pop(0), self._kill.sigkill_after or 0
            self._write(event="kill", signal=name, moment=self._moment, phase=self._phase, step=self._step, place=place)
            for pid in sorted((self._pids[rank] for rank in self._kill.victims), key=lambda pid: pid == self._pid):
                with suppress(ProcessLookupError):
                    (os.killpg if self._kill.with_workers else os.kill)(pid, signal.Signals[name])

    def _write(self, **entry: Any) -> None:
        os.write(self._journal, json.dumps(entry).encode() + b"\n")


def _checksum(model: Any) -> str:
    digest = hashlib.sha256()
    for module in model.values() if isinstance(model, dict) else [model]:
        for tensor in module.state_dict().values():
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest.update(local.flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def journal_path(folder: Path, rank: int) -> Path:
    return folder.parent / f"journal-{folder.name}-{rank}.jsonl"


def log_path(folder: Path) -> Path:
    return folder.parent / f"output-{folder.name}.log"


def read_journal(folder: Path, rank: int) -> list[dict[str, Any]]:
    path = journal_path(folder, rank)
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _run_rank(recipe: Recipe, folder: Path, rank: int, port: int, kill: Kill | None, pids: Any) -> None:
    os.setpgid(0, 0)
    pids[rank] = os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a background job
    with log_path(folder).open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder.parent)
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    if recipe.processes > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(recipe.processes), LOCAL_WORLD_SIZE=str(recipe.processes))
    torch.set_num_threads(1)
    if recipe.layout == "FSDP2":
        turn_on_fsdp2("bf16" if recipe.config["precision"] == "bf16" else "no")
    observer = Observer(folder, rank, kill, pids)
    trainer = build_trainer(recipe, folder, rank, observer, observer.notify)
    trainer.fit()
    observer.after_fit(trainer)
    observer.at_exit()


class Launch:
    """One start of the job, in processes that are forked from this one."""

    def __init__(self, recipe: Recipe, folder: Path, kill: Kill | None = None) -> None:
        self._folder, self._kill = folder, kill
        self._earlier = 0 if kill is None else len(read_journal(folder, kill.sender))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        pids = _FORK.RawArray("i", recipe.processes)
        self._processes = [
            _FORK.Process(target=_run_rank, args=(recipe, folder, rank, port, kill, pids))
            for rank in range(recipe.processes)
        ]
        for process in self._processes:
            process.start()

    def signals_sent(self) -> list[dict[str, Any]]:
        entries = [] if self._kill is None else read_journal(self._folder, self._kill.sender)[self._earlier :]
        return [entry for entry in entries if entry["event"] == "kill"]

    def wait(self) -> list[int]:
        """The exit codes. Once training has begun, a process that loses its peer must end by itself."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while None in (codes := [process.exitcode for process in self._processes]):
            if time.monotonic() > deadline:
                raise Failure(f"the job hung, with exit codes {codes}")
            if any(codes) and all(entry["phase"] == "start-up" for entry in self.signals_sent()):
                self.end()  # as a launcher would: the other may be waiting for the dead one to join a group
            time.sleep(0.02)
        return codes

    def require_no_workers_left(self) -> None:
        """A process's sentinel is a pipe that its workers inherit, so it closes when the last of them has ended."""
        for process in self._processes:
            if not multiprocessing.connection.wait([process.sentinel], PATIENCE_SECONDS):
                raise Failure(f"workers outlived the job, after {self._kill}")

    def end(self) -> None:
        for process in self._processes:
            if not multiprocessing.connection.wait([process.sentinel], 0):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
