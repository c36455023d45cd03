"""The callback that reports a run's split and stores it in the run's folder."""

import json
from dataclasses import asdict
from typing import Any

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.files import write_atomically
from accel_trainer.protein.job import ProteinDataset
from accel_trainer.protein.splits import count_near_copies

logger = distributed.main_logger(__name__)

# The mean over this many rows is precise enough to choose a checkpoint.
_ENOUGH_EVAL_ROWS = 2000


class SplitReport(Callback):
    """Logs how many held-out sequences have a near copy in training, and writes `split.json` in the run's folder.

    It also warns if evaluating the held-out set will take longer than the training between two evaluations.
    """

    def __init__(self, train_data: ProteinDataset, eval_data: ProteinDataset | None) -> None:
        self._train, self._eval = train_data, eval_data

    def on_fit_start(self, trainer: Any) -> None:
        train, held_out = self._train, self._eval
        if held_out is None or not distributed.is_main():
            return
        report = count_near_copies(train, held_out, cache_dir=train._cache_dir)
        logger.info("Split: %s", report)
        record = {
            "train": {"source": train._name, "fingerprint": train.fingerprint},
            "eval": {"source": held_out._name, "fingerprint": held_out.fingerprint},
            "method": held_out._split or {"by": "separate source"},
            "near_copies": asdict(report),
            "held_out_records": held_out._queries.numbers.tolist(),
        }
        write_atomically(trainer.run_dir / "split.json", json.dumps(record) + "\n")
        self._warn_of_long_evaluation(trainer.config, held_out)

    def _warn_of_long_evaluation(self, config: Any, held_out: ProteinDataset) -> None:
        if config.eval.max_samples or not config.eval.every_steps or len(held_out) <= _ENOUGH_EVAL_ROWS:
            return
        evaluated = int(held_out.lengths.sum())
        step_tokens = config.data.batch_tokens or (config.data.batch_size or 32) * evaluated / len(held_out)
        trained = step_tokens * config.eval.every_steps
        if evaluated > 3 * trained:  # a forward pass costs about a third of a training step
            logger.warning(
                "Each evaluation reads %s tokens, and the training between two of them only %s, so most of the time "
                "will go to evaluation; set eval.max_samples=%d, or raise eval.every_steps",
                f"{evaluated:,}", f"{trained:,.0f}", _ENOUGH_EVAL_ROWS,
            )  # fmt: skip
