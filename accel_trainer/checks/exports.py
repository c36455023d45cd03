"""Whether the export loads back, and gives the outputs of the model that was trained."""

from typing import Any

import torch

from accel_trainer import distributed
from accel_trainer.checks.measures import fingerprint, largest_difference, on_any_process, relative_difference
from accel_trainer.checks.report import Row
from accel_trainer.checks.trials import Trial, Trials, copied
from accel_trainer.errors import AccelTrainerError
from accel_trainer.integrations.reloading import difference_from_pretrained
from accel_trainer.loop.overrides import is_overridden
from accel_trainer.optimization.losses import Mean, as_mapping, call_model
from accel_trainer.optimization.weighting.rules import tensors_of
from accel_trainer.runs.weights import load_weights
from accel_trainer.seeding import seed_host_and_device

EXPORT = "the export loads back"
_TOLERANCE = 1e-4


def check_export(trials: Trials, trial: Trial) -> Row:
    """`trial` is the latest. Afterwards the model no longer holds its weights."""
    root = trials.models.root
    try:
        folder = trials.trainer.export(trials.session.run.dir / "checked-export", "latest")
        trained_outputs, trained_weights = _outputs_and_weights(trials, trial.first_batch, averaged=True)
        trials.restore_model()
        load_weights(root, folder)
    except AccelTrainerError as error:
        return Row(EXPORT, "FAIL", note=str(error))
    outputs, weights = _outputs_and_weights(trials, trial.first_batch, averaged=False)

    if on_any_process(outputs is None or trained_outputs is None):
        difference, note = largest_difference(weights, trained_weights), "The weights were compared."
    else:
        difference, note = relative_difference(outputs, trained_outputs), ""
    # Kernels on a GPU may round differently from call to call.
    is_rounded = trials.session.device.type != "cpu" and trials.session.accelerator.mixed_precision != "no"
    if difference > (0.02 if is_rounded else _TOLERANCE):
        note = (
            "The trained model depends on something that its export lacks, such as an attribute or a buffer with "
            "persistent=False that changes in training. Keep it in a parameter or a persistent buffer."
        )
        return Row(EXPORT, "FAIL", f"{difference:.1e}", note)
    if not trials.models.are_sharded and (
        problem := distributed.on_main(lambda: difference_from_pretrained(root, folder))
    ):
        note = f"from_pretrained {problem}. Keep the model's config in step with any change made to its layers."
        return Row(EXPORT, "FAIL", f"{difference:.1e}", note)
    return Row(EXPORT, "pass", f"{difference:.1e}", note)


def _outputs_and_weights(trials: Trials, batch: Any, averaged: bool) -> tuple[Any, Any]:
    """The outputs are None for a job that only `train_step` knows how to call."""
    trainer, session, objects = trials.trainer, trials.session, trials.snapshot_of_objects()
    with session.device_settings(), trials.models.evaluating(averaged), torch.no_grad():
        weights = fingerprint(trials.models.root.state_dict().values())
        seed_host_and_device(0, session.device)
        try:
            with session.accelerator.autocast():
                outputs = _outputs(trainer, copied(batch))
        except Exception:  # the job's loss may need training mode, or what its own `train_step` prepares
            outputs = None
    objects.restore()  # the call may have changed the subclass
    tensors = [tensor for _, tensor in tensors_of(outputs, 0) if tensor.is_floating_point()]
    return (fingerprint(tensors).values.nan_to_num(0, 0, 0) if tensors else None), weights


def _outputs(trainer: Any, batch: Any) -> Any:
    if not is_overridden(trainer, "compute_loss"):
        return call_model(trainer.model, batch)
    return [each.value if isinstance(each, Mean) else each for each in as_mapping(trainer.compute_loss(batch)).values()]
