"""`checkpoint.mirror` as the Trainer uses it. The main process copies, and every process hears the outcome."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accel_trainer import distributed
from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.errors import AccelTrainerError
from accel_trainer.mirror.upload import Mirror
from accel_trainer.watchdog import activity

logger = distributed.main_logger(__name__)


@contextmanager
def mirroring(mirror: Mirror | None, is_urgent: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Refuses a mirror that is not this run's before the block, and waits for the last copy after it.

    `is_urgent` says that the job was told to stop. An outage is then not waited out, and is only a warning.
    """
    if mirror is None:
        yield
        return
    distributed.on_main(mirror.check)
    try:
        yield
    except Exception:
        mirror.close()
        raise
    activity("copying to the mirror")
    distributed.on_main(lambda: _finish(mirror, is_urgent))


def open_mirror(url: str | None, run_dir: Path, checkpoints: SupervisedCheckpoints) -> Mirror | None:
    if url is None:
        return None
    mirror = Mirror(url, run_dir, checkpoints.steps_to_keep)
    checkpoints.on_rotated = mirror.update
    return mirror


def _finish(mirror: Mirror, is_urgent: Callable[[], bool]) -> None:
    try:
        mirror.finish(is_urgent)
    except AccelTrainerError as error:
        if not is_urgent():
            raise
        logger.warning("%s", error)
