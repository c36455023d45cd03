"""With no timeout, a thread describes each long wait in train.log, and leaves the job alone."""

import faulthandler
import tempfile

from accel_trainer.watchdog import report
from accel_trainer.watchdog.monitor import Monitor, split_stacks

LONG_WAIT_SECONDS = 60.0
# A job with slow steps should not report each one, so the limit grows. It stays below NCCL's own of ten minutes.
MAX_LONG_WAIT_SECONDS = 480.0


class LongWaitMonitor(Monitor):
    def read_stacks(self) -> tuple[str, dict[str, str]]:
        try:
            with tempfile.TemporaryFile() as file:
                faulthandler.dump_traceback(file, all_threads=True)
                file.seek(0)
                return split_stacks(file.read().decode(errors="replace"), self.progress.thread)
        except OSError:
            return "", {}

    def on_stall(self) -> None:
        if (statuses := self.collect_statuses()) is None:
            return
        is_reporter, since = self.is_reporter(statuses), self.now - self.job_idle_seconds()
        if is_reporter:
            self.write_to_log(
                f"No progress for {self.now - since:.0f} s: {report.headline(statuses, self.world_size)}. "
                "Still waiting; set train.timeout to end such a job.\n" + report.details(statuses, self.world_size)
            )
        while self.is_stalled():
            if not self.tick():
                return
        self.withdraw_answer()
        if is_reporter:
            self.write_to_log(f"Progress resumed after {self.now - since:.0f} s.")
        self.seconds = max(self.seconds, min(2 * (self.now - since), MAX_LONG_WAIT_SECONDS))
