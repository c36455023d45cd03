"""The calls to one of Accelerate's trackers, and what wandb and mlflow need beyond them."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from accel_trainer.files import write_atomically

MLFLOW_RUN_FILE = "mlflow_run_id"
MLFLOW_MAX_NAME = 250


def client_for(name: str, run_dir: Path, config: Mapping[str, Any]) -> "Client":
    return {"wandb": WandbClient, "mlflow": MlflowClient}.get(name, Client)(name, run_dir, config)


class Client:
    def __init__(self, name: str, run_dir: Path, config: Mapping[str, Any]) -> None:
        self.tracker: Any = None
        self._name, self._run_dir = name, run_dir
        self._config = {key: v if isinstance(v, int | float | str) else str(v) for key, v in config.items()}

    def project(self) -> str:
        return str(self._config.get("run.name", self._run_dir.name))

    def start(self) -> None:
        # What `Accelerator.init_trackers` does, but for one tracker, so that its failure leaves the others working.
        kind = LOGGER_TYPE_TO_CLASS[self._name]
        folder = [str(self._run_dir)] if kind.requires_logging_directory else []
        self.tracker = kind(self.project(), *folder)
        self.tracker.start()

    def store_config(self) -> None:
        self.tracker.store_init_configuration(self._config)

    def log(self, step: int, values: dict[str, float]) -> None:
        self.tracker.log(values, step=step)

    def finish(self, failed: bool) -> None:
        self.tracker.finish()


class WandbClient(Client):
    def project(self) -> str:
        # Accelerate always passes a project, which wandb prefers to its own variable.
        return os.environ.get("WANDB_PROJECT") or super().project()

    def finish(self, failed: bool) -> None:
        self.tracker.tracker.finish(exit_code=int(failed))


class MlflowClient(Client):
    """With MLFLOW_RUN_ID the run already has parameters and values, and mlflow can neither change nor delete them."""

    def start(self) -> None:
        import mlflow

        super().start()
        self._api = mlflow.MlflowClient()
        self._run_id = self.tracker.tracker.info.run_id
        self._earlier = self.tracker.tracker.data
        self._earlier_values: dict[str, set[tuple[int, float]]] = {}
        self._metric_names = MlflowNames()
        with suppress(OSError, ValueError, mlflow.MlflowException):  # the last attempt's run may be gone
            self._mark_killed_attempt()
        with suppress(OSError):
            write_atomically(self._run_dir / MLFLOW_RUN_FILE, self._run_id)

    def store_config(self) -> None:
        names, stored = MlflowNames(), self._earlier.params
        config = {names.valid(key): str(value) for key, value in self._config.items()}
        self.tracker.store_init_configuration({key: value for key, value in config.items() if key not in stored})
        for key, value in config.items():
            tag = f"changed.{key}"[:MLFLOW_MAX_NAME]
            if stored.get(key, value) != value or tag in self._earlier.tags:
                self._api.set_tag(self._run_id, tag, value)

    def log(self, step: int, values: dict[str, float]) -> None:
        renamed = {self._metric_names.valid(key): value for key, value in values.items()}
        if new := {key: value for key, value in renamed.items() if not self._already_has(key, step, value)}:
            self.tracker.log(new, step=step)

    def finish(self, failed: bool) -> None:
        import mlflow

        mlflow.end_run("FAILED" if failed else "FINISHED")

    def _already_has(self, key: str, step: int, value: float) -> bool:
        """A resume repeats the steps after its checkpoint, which would each get a second point."""
        if key in self._earlier.metrics and key not in self._earlier_values:
            history = self._api.get_metric_history(self._run_id, key)
            self._earlier_values[key] = {(point.step, point.value) for point in history if point.step >= step}
        return (step, value) in self._earlier_values.get(key, ())

    def _mark_killed_attempt(self) -> None:
        """A killed process cannot end its mlflow run, which would show as running for ever."""
        previous = (self._run_dir / MLFLOW_RUN_FILE).read_text().strip()
        if previous != self._run_id and self._api.get_run(previous).info.status == "RUNNING":
            self._api.set_terminated(previous, "KILLED")


class MlflowNames:
    """mlflow rejects a whole record if one name has unusual punctuation, is too long, or is not a normalised path."""

    def __init__(self) -> None:
        self._originals: dict[str, str] = {}

    def valid(self, name: str) -> str:
        """`recall@10` becomes `recall_at_10`. Different names stay different."""
        parts = re.sub(r"[^\w\-.: /]", "_", name.replace("@", "_at_")).split("/")
        renamed = re.sub(r"^\.\.", "__", "/".join(part if part.strip(".") else "_" for part in parts))
        if len(renamed) > MLFLOW_MAX_NAME or self._originals.setdefault(renamed, name) != name:
            return f"{renamed[: MLFLOW_MAX_NAME - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"
        return renamed
