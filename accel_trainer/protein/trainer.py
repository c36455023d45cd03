"""The Trainer for masked protein modelling."""

import math
from typing import Any

from accel_trainer.protein.tokenizer import PAD
from accel_trainer.trainer import Trainer


class E1Trainer(Trainer):
    """Trains `E1ForMaskedLM` on batches of `E1Collator`, and logs loss, perplexity and accuracy over the targets."""

    def compute_loss(self, batch: Any) -> dict[str, Any]:
        output, labels = self.model(**batch), batch["labels"]
        correct = ((output.logits.argmax(dim=-1) == labels) & (labels != PAD)).sum()
        return {"loss": output.loss, "weight": output.weight, "accuracy": correct / output.weight.clamp(min=1)}

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        if "loss" not in means:
            return {}
        return {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}
