"""A training script for the tests that signal or kill it. With PAUSE=step or PAUSE=eval it waits there for a signal."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from accel_trainer import distributed, load_config
from tests.support.toys import Noisy, Regressor, mlp

SETTINGS = ["train.max_steps=12", "data.batch_size=6", "eval.every_steps=4", "log.trackers=[]"]


class Pausing(Regressor):
    def compute_loss(self, batch):
        if self.state.step == 4 and os.environ.get("PAUSE") == ("step" if self.model.training else "eval"):
            del os.environ["PAUSE"]
            Path(f"paused-{distributed.rank()}-{os.getpid()}").touch()
            deadline = time.monotonic() + 100
            while not Path("signalled").exists() and time.monotonic() < deadline:
                time.sleep(0.02)
        dies = os.environ.get("DIE") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and distributed.rank() == 1
        if dies and self.state.step == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compute_loss(batch)


def train(*arguments):
    data = Noisy(27)
    config = load_config(argv=[*SETTINGS, *arguments])
    Pausing(mlp(0.3), data, Noisy(20), config=config, collate_fn=data.collate).fit()


if __name__ == "__main__":
    train(*sys.argv[1:])
