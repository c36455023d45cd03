"""What a run says about itself at its start and at its end."""

from pathlib import Path

from accel_trainer.data.source import Source
from accel_trainer.devices import device_name
from accel_trainer.loop.session import Session
from accel_trainer.state import TrainState

_ENDINGS = {
    "max_steps": ("train.max_steps is reached", "raise it to go on"),
    "max_epochs": ("the limit of epochs is reached", "raise train.max_epochs to go on"),
    "max_tokens": ("train.max_tokens is reached", "raise it to go on"),
    "patience": ("eval.patience is used up", "raise it to go on"),
    "max_time": ("train.max_time is used up", None),
    "signal": ("a signal arrived", None),
    "requested": ("a stop was requested", None),
}


def opening_facts(session: Session, source: Source) -> dict[str, str]:
    accelerator, data, batch_size, steps = session.accelerator, source.config, source.batch_size, session.planned_steps
    name, processes = device_name(session.device), session.layout.data_size
    strategy = max(model.strategy.name for model in session.models.by_name.values())  # a frozen model may have none
    layout = f", {strategy}" if strategy else ""
    budget, unit = (
        (data.batch_tokens, "padded tokens" if data.group_lengths else "tokens")
        if data.batch_tokens
        else (batch_size, "samples")
    )
    batch = f"{budget:,} {unit} a step" if budget else "the DataLoader's batches"
    if budget and processes > 1:
        batch += f" = {processes} processes x {budget / processes:,.6g}"
    limits = (
        [f"{data.micro_batch_tokens:,} {'tokens' if data.pack else 'padded tokens'}"] if data.micro_batch_tokens else []
    )
    if data.micro_batch_size is not None:
        limits.append("what fits" if data.micro_batch_size == "auto" else f"{data.micro_batch_size} samples")
    if limits:
        batch += f", in micro-batches of at most {' and '.join(limits)}"
    return {
        "devices": f"{processes} x {name}{layout}",
        "precision": "fp32" if accelerator.mixed_precision == "no" else f"{accelerator.mixed_precision} mixed",
        "batch": batch,
        "steps": "not known in advance" if steps is None else f"{steps:,}",
    }


def closing_message(state: TrainState, run_dir: Path, trained: bool) -> str:
    cause, cure = _ENDINGS[str(state.stop_reason)]
    cure = cure or f"go on with run.resume={run_dir}"
    opening = "Stopped" if trained else "Nothing to train: the run stands"
    lines = [f"{opening} at step {state.step} ({state.stop_reason}): {cause}; {cure}"]
    if state.skipped_steps:
        lines.append(f"skipped     {state.skipped_steps} step(s); train.log says why")
    lines += [f"run         {run_dir}", f"metrics     {run_dir / 'metrics.jsonl'}"]
    lines.append(f"checkpoint  {run_dir / 'checkpoints' / f'checkpoint-{state.step}'}")
    return "\n".join(lines)
