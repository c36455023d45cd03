import math

import pytest
import torch

from accel_trainer import AccelTrainerError, Callback, Trainer
from tests.support.processes import run_processes
from tests.support.toys import Noisy, Regressor, Tagger, curve, mlp, pad, points, settings, texts, trained

BUDGETS = [{"batch_size": 1}, {"batch_size": 4}, {"batch_size": 32, "micro_batch_size": 3}, {"batch_tokens": 40}]


def lengths(count):
    return [1 + 5 * i % 17 for i in range(count)]


class Scorer(Trainer):
    def eval_step(self, batch):
        rows = [row[row > 0] for row in batch["input_ids"]]
        outputs = {"total": batch["input_ids"].sum(1), "tokens": rows, "text": [f"{len(row)} long" for row in rows]}
        return {**self.compute_loss(batch), **outputs}

    def compute_metrics(self, outputs):
        return {"count": len(outputs["total"]), "largest": outputs["total"].max()}

    def derive_metrics(self, means):
        return {"perplexity": math.exp(means["loss"])}


def evaluate_everything():
    trainers = [Scorer(Tagger(), config=settings(data=budget), collate_fn=pad) for budget in BUDGETS]
    sets = {count: texts(lengths(count)) for count in (1, 7, 22)}
    return [(count, t.evaluate(data), t.predict(data)) for t in trainers for count, data in sets.items()]


def test_each_sample_counts_once_and_outputs_come_in_order():
    first, second = run_processes(evaluate_everything)
    assert [metrics for _, metrics, _ in first] == [metrics for _, metrics, _ in second]
    for count, metrics, outputs in [*evaluate_everything(), *first, *second]:
        samples = texts(lengths(count))
        loss, totals = Tagger()(**pad(samples))["loss"].item(), [int(s["input_ids"].sum()) for s in samples]
        expected = {"loss": loss, "perplexity": math.exp(loss), "count": count, "largest": max(totals)}
        assert metrics == pytest.approx(expected, rel=1e-5)
        assert outputs["total"].tolist() == totals
        assert [row.tolist() for row in outputs["tokens"]] == [sample["input_ids"].tolist() for sample in samples]
        assert outputs["text"] == [f"{length} long" for length in lengths(count)]


def train_with_evaluations():
    def run(every):
        data, model = Noisy(24), torch.nn.Sequential(mlp(0.3), torch.nn.BatchNorm1d(1))
        config = settings(train={"max_steps": 7}, data={"batch_size": 8}, eval={"every_steps": every})
        trainer = Regressor(model, data, Noisy(9), config=config, collate_fn=data.collate)
        return trained(trainer), trainer.evaluate()

    (often, often_metrics), (seldom, seldom_metrics) = run(1), run(100)
    return torch.equal(often, seldom) and often_metrics == seldom_metrics


def test_evaluating_more_often_changes_nothing():
    assert train_with_evaluations()
    assert all(run_processes(train_with_evaluations))


def test_named_sets_and_evaluating_by_hand():
    class Listener(Callback):
        def on_evaluate(self, trainer, metrics):
            self.metrics = metrics

    sets, listener = {"near": points(5), "far": points(6, seed=1)}, Listener()
    config = settings(eval={"metric": "far/mae"})
    trainer = Regressor(mlp(), points(8), sets, config=config, callbacks=[listener])
    state = trainer.fit()
    assert listener.metrics == trainer.evaluate()
    assert set(listener.metrics) == {"near/loss", "near/mae", "far/loss", "far/mae"}
    by_hand = trainer.evaluate(points(3, seed=2), name="test")
    assert (state.best_step, state.best_metric) == (1, listener.metrics["far/mae"])
    assert curve(trainer.run_dir, split="test") == {1: by_hand["loss"]}


def test_a_misspelt_metric_lists_the_names_and_loses_no_step():
    def trainer(metric):
        config = settings(dir="run", train={"max_steps": 3}, eval={"metric": metric})
        return Regressor(mlp(), points(96), points(4), config=config)

    with pytest.raises(AccelTrainerError, match=r"'mea'.*loss, mae"):
        trainer("mea").fit()
    mended = trainer("mae")
    mended.train_step = None
    assert mended.fit().best_step == 3


def test_modes_and_generators_are_as_before_after_an_evaluation():
    model = mlp(0.5)
    model[0].eval()
    trainer, before = Regressor(model, config=settings()), torch.get_rng_state()
    assert trainer.evaluate(points(9)) == trainer.evaluate(points(9))
    assert [module.training for module in model] == [False, True, True, True]
    assert torch.equal(torch.get_rng_state(), before)


def test_fit_leaves_the_generators_as_they_were_so_that_the_next_model_differs():
    trainer, before = Regressor(mlp(0.5), points(4), config=settings()), torch.get_rng_state()
    trainer.fit()
    assert torch.equal(torch.get_rng_state(), before)


def test_predict_needs_per_sample_outputs():
    with pytest.raises(AccelTrainerError, match="per-sample outputs"):
        Regressor(mlp(), config=settings()).predict(points(3))
