"""Trains many of transformers' classes and PEFT's methods, tiny and random, and looks for silently wrong results.

For each: the gradient of a cut batch against plain autograd on the whole, the evaluation loss, a resume, and an export
that the library loads back. The exit status is 1 if anything is wrong without a warning, or warns without being wrong.

    python benchmarks/model_sweep.py                  everything
    python benchmarks/model_sweep.py Bert LoRA        the cases whose names contain one of these words
"""

import argparse
import io
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from sweep_models import CASES, ROWS, Batch, Case

from accel_trainer import Callback, Trainer

TOLERANCE = 1e-3


class Gradient(Callback):
    def on_fit_start(self, trainer: Trainer) -> None:
        without_batch_statistics(trainer.unwrapped_model)

    def on_step_end(self, trainer: Trainer) -> None:
        self.value = gradient_of(trainer.unwrapped_model)


class StopAfterOneStep(Callback):
    def on_step_end(self, trainer: Trainer) -> None:
        trainer.request_stop()


def without_batch_statistics(model: torch.nn.Module) -> None:
    """BatchNorm depends on the cut by its nature."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval()


def gradient_of(model: torch.nn.Module) -> torch.Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().cpu() for p in trained])


def rows_of(batch: Batch, rows: list[int]) -> Batch:
    def take(value: Any) -> Any:
        return value[rows] if torch.is_tensor(value) else [value[i] for i in rows] if isinstance(value, list) else value

    return {key: take(value) for key, value in batch.items()}


def make_trainer(model: Any, batch: Batch, folder: Path, micro: int, steps: int, *callbacks: Callback) -> Trainer:
    """One step leaves the weights as they are."""
    config = {
        "run": {"dir": str(folder), "snapshot_exclude": ["*"]},
        "log": {"trackers": []},
        "data": {"batch_size": ROWS, "micro_batch_size": micro, "shuffle": False},
        "train": {"max_steps": steps, "grad_clip": None},
        "optimizer": {"params": {"lr": 0.0 if steps == 1 else 0.01}},
    }
    collate = lambda rows: rows_of(batch, rows)  # noqa: E731
    return Trainer(model, list(range(ROWS)), config=config, collate_fn=collate, callbacks=callbacks)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("accel_trainer").addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield messages
    finally:
        logging.getLogger("accel_trainer").removeHandler(handler)


def compare_cuts(case: Case, folder: Path) -> dict[str, Any]:
    """Single samples can only be watched. With three in a micro-batch, the start-up check compares gradients too."""
    model, batch = case.model(dropout=False).train(), case.batch()
    without_batch_statistics(model)
    model(**batch).loss.backward()
    with torch.no_grad():
        expected, expected_loss = gradient_of(model), model.eval()(**batch).loss.item()
    wrong, errors, loss_errors, warned = [], [], [], []
    for micro in (1, 3):
        with collected_warnings() as warnings:
            trainer = make_trainer(model, batch, folder / f"cut-{micro}", micro, 1, gradient := Gradient())
            trainer.fit()
            loss = trainer.evaluate(list(range(ROWS)))["loss"]
        errors.append(((gradient.value - expected).norm() / expected.norm()).item())
        loss_errors.append(abs(loss / expected_loss - 1))
        wrong.append(max(errors[-1], loss_errors[-1]) > TOLERANCE)
        warned.append(warnings[:1])
    if any(is_wrong and not warning for is_wrong, warning in zip(wrong, warned, strict=True)):
        outcome = "SILENTLY WRONG"
    else:  # a loss that one cut gets wrong deserves its warning, even where another cut is right by chance
        outcome = "reported" if any(wrong) else "FALSE WARNING" if any(warned) else "exact"
    return {"loss": outcome, "gradient_error": max(errors), "eval_error": max(loss_errors), "warnings": warned}


def resume_and_export(case: Case, folder: Path) -> dict[str, Any]:
    """With dropout."""
    batch = case.batch()
    with collected_warnings() as warnings:
        make_trainer(unbroken := case.model(dropout=True), batch, folder / "whole", 3, 3).fit()
        make_trainer(case.model(dropout=True), batch, folder / "broken", 3, 3, StopAfterOneStep()).fit()
        trainer = make_trainer(resumed := case.model(dropout=True), batch, folder / "broken", 3, 3)
        trainer.fit()
        exported = trainer.export(folder / "export", "latest")
        if case.adapter is None:
            loaded = type(resumed).from_pretrained(exported)
        else:
            import peft

            # PEFT's AdaLoRA cannot compute a loss once it is loaded for inference only.
            is_trainable = case.adapter[0] == "AdaLoraConfig"
            loaded = peft.PeftModel.from_pretrained(case.base(dropout=True), exported, is_trainable=is_trainable)
    pairs = zip(unbroken.state_dict().values(), resumed.state_dict().values(), strict=True)
    with torch.no_grad():
        outputs = [model.cpu().eval()(**batch) for model in (resumed, loaded)]
    key = "logits" if "logits" in outputs[0] else "loss"
    return {
        "resume": all(torch.equal(*pair) for pair in pairs),
        "export": torch.allclose(outputs[0][key], outputs[1][key], rtol=1e-4, atol=1e-5),
        "other_warnings": [warning for warning in warnings if "how the batch is cut" not in warning],
    }


def run_case(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        result = compare_cuts(case, Path(scratch)) | resume_and_export(case, Path(scratch))
    is_sound = result["loss"].islower() and result["resume"] and result["export"] and not result["other_warnings"]
    return {"name": case.name, "family": case.family, "ok": is_sound, **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--out", type=Path, default=Path("logs/benchmarks/model_sweep.json"))
    options = parser.parse_args()
    cases = [case for case in CASES if not options.words or any(word in case.name for word in options.words)]
    if not cases:
        parser.error(f"no case has any of {options.words} in its name")
    results = []
    for case in cases:
        if "ObjectDetection" in case.name and find_spec("scipy") is None:
            print(f"{case.name:<50} skipped: its loss needs scipy")
            continue
        try:
            result = run_case(case)
            line = "{loss:<15} gradient {gradient_error:.0e}  eval {eval_error:.0e}  resume {resume}  export {export}"
            text = " ".join([line.format(**result), *result["other_warnings"][:1]])
        except Exception as error:  # one class's failure must not hide the others' results
            result = {"name": case.name, "family": case.family, "ok": False, "loss": "ERROR", "error": repr(error)}
            text = f"ERROR {error!r}"
        results.append(result)
        print(f"{case.name:<50} {text}", flush=True)
    for family in dict.fromkeys(result["family"] for result in results):
        print(f"{family}: {dict(Counter(result['loss'] for result in results if result['family'] == family))}")
    failed = [result["name"] for result in results if not result["ok"]]
    print(f"{len(results)} cases of {len({case.model_class for case in cases})} classes; failed: {failed or 'none'}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=2) + "\n")
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
