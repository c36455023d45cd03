"""The training script that `run.py` submits. On its first attempt it is slow in the way that SCENARIO names."""

import hashlib
import json
import os
import signal
import socket
import time

from accel_trainer import Callback, TrainerConfig, distributed, load_config
from tests.support.toys import Regressor, mlp, points, weights

SCENARIO = os.environ["SCENARIO"] if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" else "unbroken"
SLOW_FROM_STEP = 20  # which has a checkpoint


def mark_slow(trainer):
    (trainer.run_dir / "slow").touch()


class Slow(Callback):
    def on_step_end(self, trainer):
        if trainer.state.step <= SLOW_FROM_STEP or SCENARIO in ("unbroken", "slow_evaluation"):
            return
        mark_slow(trainer)
        if SCENARIO == "stall" and distributed.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3600 if SCENARIO == "slow_stop" else 1)


class Job(Regressor):
    def eval_step(self, batch):
        if SCENARIO == "slow_evaluation":
            mark_slow(self)
            time.sleep(6)
        return super().eval_step(batch)


if __name__ == "__main__":
    config = load_config(TrainerConfig)
    trainer = Job(mlp(dropout=0.1), points(64), points(400), config=config, callbacks=[Slow()])
    state = trainer.fit()
    machines = distributed.gather([socket.gethostname(), len(os.sched_getaffinity(0))])
    if distributed.is_main() and state.stop_reason == "max_steps":
        digest = hashlib.sha256(weights(trainer.unwrapped_model).numpy().tobytes()).hexdigest()
        (trainer.run_dir / "result.json").write_text(json.dumps({"weights": digest, "machines": machines}))
