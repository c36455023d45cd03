"""How long a save blocks training, beside one copy of the same state into host memory that is already in use.

The state is a stack of linear layers with AdamW's two moments: 600 MB by default, on CUDA when there is one.
Each side's first save allocates memory, so it is reported apart from the rounds.
"""

import tempfile
import time
from pathlib import Path

import torch
from reporting import fill_defaults, make_parser, positive, ratios, report, run_script, spread, turns
from torch import nn

from accel_trainer import Checkpoints, distributed
from accel_trainer.checkpoint.store import verify

COLUMNS = {
    "Side": ("side", ""),
    "Blocked, ms": ("blocked_ms", ".0f"),
    "Times one copy": ("ratio", ".2f"),
    "First time, ms": ("first_ms", ".0f"),
    "Until on disk, ms": ("on_disk_ms", ".0f"),
}


def build_state(megabytes: int) -> dict:
    layers = 48
    width = round((megabytes * 1e6 / (3 * 4 * layers)) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(distributed.device())
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def synchronize() -> None:
    if distributed.device().type == "cuda":
        torch.cuda.synchronize()


class Copy:
    def __init__(self, objects: dict) -> None:
        moments = [tensor for state in objects["optimizer"].state.values() for tensor in state.values()]
        self.tensors = [*objects["model"].state_dict().values(), *moments]
        self.buffers = [torch.empty(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in self.tensors]

    def save(self, step: int, objects: dict) -> None:
        for buffer, tensor in zip(self.buffers, self.tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        synchronize()

    def wait(self) -> None:
        pass


def take_turn(side: Copy | Checkpoints, step: int, objects: dict) -> tuple[float, float]:
    synchronize()
    start = time.perf_counter()
    side.save(step, objects)
    returned = time.perf_counter()
    side.wait()
    return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "save_stall")
    parser.add_argument("--megabytes", type=positive, help="default: 600")
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure; default: the temporary one")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, megabytes=1, rounds=1)
    fill_defaults(options, megabytes=600, rounds=7)
    objects = build_state(options.megabytes)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        savers = {
            "background save": Checkpoints(Path(scratch, "background"), keep_last=1),
            "synchronous save": Checkpoints(Path(scratch, "synchronous"), keep_last=1, background=False),
        }
        sides = {"one copy": Copy(objects), **savers}
        first = {name: take_turn(side, 0, objects)[0] for name, side in sides.items()}
        times = {name: [] for name in sides}
        for step, name in enumerate(turns(list(sides), options.rounds), 1):
            times[name].append(take_turn(sides[name], step, objects))
        if problems := [problem for saver in savers.values() for problem in verify(saver.path_of(saver.steps[-1]))]:
            raise SystemExit(f"a checkpoint is not whole: {problems}")
    blocked = {name: [blocked for blocked, _ in measured] for name, measured in times.items()}
    rows = [
        {
            "side": name,
            "blocked_ms": spread(blocked[name]),
            "ratio": ratios(blocked[name], blocked["one copy"]),
            "first_ms": first[name],
            "on_disk_ms": spread([total for _, total in times[name]]) if name in savers else None,
        }
        for name in sides
    ]
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
