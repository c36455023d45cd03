"""Evaluating checkpoints, the default predictions, token limits, and losses across the batch."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from accel_trainer import EMA, Callback, Trainer, set_seed
from accel_trainer.errors import CheckpointError, ConfigError
from accel_trainer.tracking import read_metrics
from tests.support.processes import run_processes
from tests.support.toys import (
    SGD,
    At,
    Regressor,
    Tagger,
    curve,
    mlp,
    pad,
    points,
    relative_error,
    settings,
    texts,
    trained,
    warnings_in,
    weights,
)


class Predicting(Regressor):
    def eval_step(self, batch):
        return {**self.compute_loss(batch), "guess": self.model(batch["x"]), "id": batch["id"]}


def overshooting(*callbacks, **sections):
    """The evaluation data wants a fifth of what training teaches, so the best step is an early one."""
    held_out = [{**point, "y": point["y"] / 5} for point in points(9, seed=1)]
    config = settings(SGD, train={"max_steps": 20}, eval={"every_steps": 2}, **sections)
    return Predicting(mlp(), points(32), held_out, config=config, callbacks=callbacks), held_out


@pytest.mark.parametrize("averaged", [False, True])
def test_a_checkpoint_is_evaluated_as_it_would_be_exported_and_the_live_weights_stay(averaged):
    trainer, held_out = overshooting(*[EMA(0.5)] * averaged)
    state, live = trainer.fit(), weights(trainer.unwrapped_model)
    last = trainer.evaluate()
    assert state.best_step < 20 and last["loss"] > state.best_metric
    assert trainer.evaluate(checkpoint="best")["loss"] == state.best_metric
    assert trainer.evaluate(checkpoint=state.best_step)["loss"] == state.best_metric
    assert trainer.evaluate(checkpoint="latest") == trainer.evaluate() == last
    exported = mlp().eval()
    exported.load_state_dict(load_file(trainer.export("best") / "model.safetensors"))
    expected = exported(torch.stack([point["x"] for point in held_out]))
    torch.testing.assert_close(trainer.predict(held_out, checkpoint="best")["guess"], expected)
    with pytest.raises(CheckpointError, match="7"):
        trainer.evaluate(checkpoint=7)
    assert torch.equal(weights(trainer.unwrapped_model), live)
    assert curve(trainer.run_dir, split="eval")[20] == last["loss"]


def test_evaluating_the_best_checkpoint_in_a_callback_does_not_change_training():
    peek = At(7, 12, action=lambda trainer: trainer.evaluate(checkpoint="best"))
    assert torch.equal(trained(overshooting(peek)[0]), trained(overshooting()[0]))


def test_evaluation_has_its_own_collator_batch_size_subset_and_interval():
    sizes = []

    def collate(samples):
        sizes.append(len(samples))
        return torch.utils.data.default_collate(samples)

    class Listing(Predicting):
        def compute_metrics(self, outputs):
            self.ids = [*getattr(self, "ids", []), outputs["id"].tolist()]
            return {}

    evaluation = {"batch_size": 4, "max_samples": 10, "every_epochs": 2, "at_start": True}
    config = settings(train={"max_epochs": 5}, data={"batch_size": 8}, eval=evaluation)
    trainer = Listing(mlp(), points(16), points(50), config=config, eval_collate_fn=collate)
    final = trained(trainer)
    assert list(curve(trainer.run_dir, split="eval")) == [0, 4, 8, 10]
    assert sizes == [4, 4, 2] * 4
    assert all(ids == trainer.ids[0] for ids in trainer.ids) and trainer.ids[0] != list(range(10))
    assert trainer.predict(points(50))["id"].tolist() == list(range(50))
    assert torch.equal(final, trained(Listing(mlp(), points(16), config=settings(config, eval={}) | {"eval": {}})))


def test_the_baseline_is_recorded_once_and_is_never_the_best():
    config = settings(
        SGD, optimizer={"params": {"lr": 50.0}}, train={"max_steps": 2}, eval={"at_start": True}, dir="run"
    )
    for stop in (True, False):
        trainer = Regressor(mlp(), points(8), points(8), config=config)
        if stop:
            trainer.request_stop()
        state = trainer.fit()
    losses = [(record["step"], record["loss"]) for record in read_metrics("run") if record["split"] == "eval"]
    assert [step for step, _ in losses] == [0, 1, 2] and losses[0][1] < state.best_metric


def test_a_run_that_resumes_at_step_0_does_not_evaluate_its_baseline_again():
    class Steps(Callback):
        def on_evaluate(self, trainer, metrics):
            evaluated.append(trainer.state.step)
            trainer.request_stop()

    evaluated, config = [], settings(train={"max_steps": 1}, eval={"at_start": True}, dir="run")
    for _ in range(2):
        Regressor(mlp(), points(8), points(8), config=config, callbacks=[Steps()]).fit()
    assert evaluated == list(curve(Path("run"), split="eval")) == [0, 1]


def test_a_metric_that_is_ranked_the_wrong_way_round_gets_a_warning(caplog):
    class Scoring(Regressor):
        def compute_loss(self, batch):
            return {**super().compute_loss(batch), "accuracy": 0.5}

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max")

    Scoring(mlp(), points(4), points(4), config=settings(eval={"metric": "accuracy", "mode": "max"})).fit()
    assert warnings_in(caplog) == []
    Scoring(mlp(), points(4), points(4), config=settings(eval={"metric": "accuracy"})).fit()
    plateau, direction = warnings_in(caplog)
    assert "ReduceLROnPlateau" in plateau and "eval.mode=max" in direction


def bert(kind):
    import transformers

    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return getattr(transformers, kind)(transformers.BertConfig(vocab_size=11, **sizes)).eval()


def pad_with_mask(samples):
    batch = {"input_ids": nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], True)}
    labels = {"labels": torch.tensor([sample["label"] for sample in samples])} if "label" in samples[0] else {}
    return {**batch, "attention_mask": (batch["input_ids"] != 0).long(), **labels}


def test_a_transformers_model_needs_only_compute_metrics_and_predicts_without_labels():
    class Scoring(Trainer):
        def compute_metrics(self, outputs):
            return {"accuracy": (outputs["logits"].argmax(-1) == outputs["labels"]).float().mean()}

    rows, config = texts([3, 7, 5, 2, 6]), settings(data={"batch_size": 2})
    for kind, key in [
        ("BertForTokenClassification", "logits"),
        ("BertForQuestionAnswering", "end_logits"),
        ("BertForSequenceClassification", "logits"),
    ]:
        model = bert(kind)
        alone = [model(row["input_ids"][None])[key][0].detach() for row in rows]
        predicted = Trainer(model, config=config, collate_fn=pad_with_mask).predict(rows)
        torch.testing.assert_close(list(predicted[key]), alone)
    labelled = [
        {**row, "label": int(logits.argmax()) ^ (i == 0)}
        for i, (row, logits) in enumerate(zip(rows, alone, strict=True))
    ]
    metrics = Scoring(model, config=config, collate_fn=pad_with_mask).evaluate(labelled)
    assert metrics["accuracy"] == pytest.approx(0.8) and metrics["loss"] > 0


def test_compute_metrics_and_a_callback_can_both_use_the_average():
    ema, seen = EMA(0.9), []

    class Sampling(Predicting):
        def compute_metrics(self, outputs):
            assert not self.model.training
            return {"first": self.model[0].weight[0, 0].item()}

    class Peek(Callback):
        def on_evaluate(self, trainer, metrics):
            plain = trainer.model[0].weight[0, 0].item()
            with ema.applied():
                seen.append((trainer.model[0].weight[0, 0].item(), metrics["first"], plain))

    config = settings(SGD, train={"max_steps": 5}, eval={"every_steps": 5})
    trainer = Sampling(mlp(), points(8), points(4), config=config, callbacks=[ema, Peek()])
    trainer.fit()
    [(averaged, in_metrics, plain)] = seen
    assert averaged == in_metrics == load_file(trainer.export("e") / "model.safetensors")["0.weight"][0, 0]
    assert averaged != plain == trainer.model[0].weight[0, 0]


def to_a_token_limit(folder, *callbacks):
    config = settings(SGD, train={"max_tokens": 150}, data={"batch_size": 3}, log={"every_steps": 1}, dir=folder)
    config["schedule"] = {"name": "linear", "warmup_share": 0.2}
    lengths, counts = [2, 9, 4, 7, 3, 8, 5], []
    count = At(*range(99), action=lambda trainer: counts.append(trainer.state.tokens_seen))
    trainer = Trainer(
        Tagger(), texts(lengths), texts([4]), config=config, collate_fn=pad, callbacks=[count, *callbacks]
    )
    return trainer, trained(trainer), counts


def token_counts():
    return to_a_token_limit("two")[1:]


def test_a_token_limit_ends_the_run_with_an_evaluation_and_is_the_schedules_horizon():
    trainer, final, counts = to_a_token_limit("whole")
    state = trainer.state
    assert counts[2] == 38 and counts[-2] < 150 <= counts[-1] == state.tokens_seen and state.stop_reason == "max_tokens"
    assert list(curve(trainer.run_dir, split="eval"))[-1] == state.step and trainer.planned_steps is None
    rates = list(curve(trainer.run_dir, "lr").values())
    peak = rates.index(max(rates))
    assert rates[0] == pytest.approx(0.1 * counts[0] / 30) and rates[-1] < 0.015 and max(rates) > 0.09
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:], reverse=True)

    to_a_token_limit("stopped", At(4))
    assert torch.equal(to_a_token_limit("stopped")[1], final)
    assert to_a_token_limit("stopped")[2] == []
    for other, other_counts in run_processes(token_counts):
        assert other_counts == counts and relative_error(other, final) < 1e-5


def test_a_token_limit_needs_tokens():
    with pytest.raises(ConfigError, match="no tokens"):
        Regressor(mlp(), points(8), config=settings(train={"max_tokens": 100})).fit()


class Contrastive(Trainer):
    def compute_loss(self, batch):
        queries = self.model(batch["x"])
        keys, start = self.gather_rows(self.model(batch["x"].flip(1)))
        return F.cross_entropy(queries @ keys.T, start + torch.arange(len(queries)))


def contrast(**data):
    set_seed(0)
    # Batches of 7, 7 and 2: on three processes the shares are uneven, and then one is empty.
    config = settings(SGD, train={"max_epochs": 2}, data={"batch_size": 7, **data})
    trainer = Contrastive(nn.Linear(4, 3), points(16), points(8, seed=1), config=config)
    return trained(trainer), trainer.evaluate()["loss"]


def test_gathered_negatives_give_one_processs_gradient_with_uneven_and_empty_shares():
    expected, loss = contrast()
    for actual, other_loss in run_processes(contrast, count=3):
        assert relative_error(actual, expected) < 1e-5 and other_loss == pytest.approx(loss, rel=1e-5)


def test_gathering_within_micro_batches_is_reported(caplog):
    contrast(micro_batch_size=4)
    assert len([text for text in warnings_in(caplog) if "gather_rows" in text]) == 1


def test_an_evaluation_loss_that_python_computes_counts_also_when_it_is_0():
    class ErrorRate(Regressor):
        def eval_step(self, batch):
            return torch.tensor(sum(index >= 6 for index in batch["id"].tolist()) / len(batch["id"]))

    assert ErrorRate(mlp(), config=settings(data={"batch_size": 2})).evaluate(points(8))["loss"] == 0.25
