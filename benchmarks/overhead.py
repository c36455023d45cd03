"""What each trainer adds to a step of about a millisecond: a small MLP, with clipping and a log line every 50 steps.

All sides train on the same batches, collated the same way, on one thread. The default is 7 rounds of 500 steps.
"""

from copy import deepcopy

import torch
from loops import LOG_EVERY, LOOPS, Job, Stopwatch, distance, run
from reporting import fill_defaults, make_parser, positive, progress, ratios, report, run_script, spread, turns
from torch import nn
from torch.utils.data import default_collate

BATCH_SIZE, FEATURES = 32, 64
COLUMNS = {"Trainer": ("trainer", ""), "ms a step": ("step_ms", ".3f"), "Over the bare loop": ("over_bare", ".2f")}


class Regressor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(x), y)}


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "overhead")
    parser.add_argument("--steps", type=positive, help="timed steps a turn")
    parser.add_argument("--width", type=positive, default=256, help="the MLP's; choose it so that a bare step is 1 ms")
    options = parser.parse_args(argv)
    fill_defaults(options, steps=LOG_EVERY if options.quick else 500, rounds=1 if options.quick else 7)
    warm_up = 2 if options.quick else LOG_EVERY

    torch.set_num_threads(1)
    torch.manual_seed(0)
    start = Regressor(options.width)
    inputs = torch.randn((warm_up + options.steps + 1) * BATCH_SIZE, FEATURES)
    samples = [{"x": x, "y": y} for x, y in zip(inputs, inputs.sum(1, keepdim=True), strict=True)]
    batches = torch.arange(len(samples)).view(-1, BATCH_SIZE).tolist()
    times, distances = {name: [] for name in LOOPS}, {}
    for name in turns(list(LOOPS), options.rounds):
        model, watch = deepcopy(start), Stopwatch(warm_up, options.steps)
        run(LOOPS[name], Job(model, samples, default_collate, batches, watch, batch_size=BATCH_SIZE))
        times[name].append(1000 * watch.seconds / options.steps)
        distances[name] = distance(model, start)
        progress(f"{name}: {times[name][-1]:.3f} ms")
    rows = [
        {
            "trainer": name,
            "step_ms": spread(times[name]),
            "over_bare": ratios(times[name], times["PyTorch"]),
            "weights_moved": distances[name],
        }
        for name in LOOPS
    ]
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
