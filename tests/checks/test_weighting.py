"""The start-up check finds what a loss is a mean over, or says that it is none."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from accel_trainer import AccelTrainerError, Mean, Trainer, distributed, set_seed
from tests.checks.jobs import (
    FROZEN,
    MEANS,
    OTHERS,
    Gradients,
    Net,
    cross_entropy,
    plain,
    rows,
    stacked,
    token_losses,
    trainer_for,
    warnings_logged,
)
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.standin import StepReads, on_standin
from tests.support.toys import SGD, At, curve, relative_error, settings, trained

# Three batches in which nothing is ignored, so that all rules agree, and then two that tell them apart.
LATE = rows((6,) * 18 + (1, 6, 2, 5, 6, 3) + (2, 2, 4, 6, 1, 5))


def check_exact(loss, data, micro, tolerance=1e-5, reference=None, **options):
    gradients = Gradients()
    with warnings_logged() as warnings:
        trainer = trainer_for(loss, data, FROZEN, data_section(micro), callbacks=[gradients], **options)
        assert trainer.fit().skipped_steps == 0
        evaluated = trainer.evaluate(data)["loss"]
    assert len(gradients.steps) == -(-len(data) // 6)
    for step, gradient in enumerate(gradients.steps):
        assert relative_error(gradient, plain(reference or loss, data[6 * step : 6 * step + 6])[1]) < tolerance, step
    assert evaluated == pytest.approx(plain(reference or loss, data)[0], rel=tolerance)
    assert warnings == []
    return trainer


def data_section(micro):
    return {"data": {"micro_batch_size": micro}}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_one_count_is_exact_even_if_the_first_batches_hide_the_count(name):
    trainer = check_exact(MEANS[name], LATE, 1)
    assert trainer.calls == 2 * len(LATE)  # training and evaluation, and never once more
    check_exact(MEANS[name], LATE[18:] + LATE[:6], 4, in_model=True)


@pytest.mark.parametrize("micro", [2, 3])
def test_a_sample_as_long_as_the_micro_batch_is_large_is_not_taken_for_the_batch(micro):
    check_exact(MEANS["loop over samples of their own lengths"], rows((micro, micro, micro, 6, 1, 5) * 3), micro)


@pytest.mark.parametrize("words", OTHERS)
@pytest.mark.parametrize("in_model", [False, True])
def test_a_loss_that_cannot_be_cut_gets_one_warning_and_only_when_it_is_cut(words, in_model):
    with warnings_logged() as warnings:
        trainer = trainer_for(OTHERS[words], rows(), train={"max_steps": 3}, in_model=in_model)
        trainer.fit()
        assert warnings == []
        trainer.config.train.max_steps, trainer.config.data.micro_batch_size = 6, 4
        trainer.fit()
    (warning,) = [each for each in warnings if "the resumed run had" not in each]
    assert words in warning and warning in (trainer.run_dir / "train.log").read_text()


def test_counts_that_differ_only_in_later_batches_are_still_reported():
    with warnings_logged() as warnings:
        trainer_for(OTHERS["different counts"], LATE, data_section(2)).fit()
    assert len(warnings) == 1 and "different counts" in warnings[0]


def test_samples_that_affect_each_other_inside_the_model_are_measured():
    with warnings_logged() as warnings:
        # The tracer cannot follow a number through Python.
        centered = lambda z, b: cross_entropy(z * z.max().item() ** 4, b["labels"])  # noqa: E731
        trainer_for(centered, rows(), data_section(3), in_model=True).fit()
    assert len(warnings) == 1 and "samples may affect each other" in warnings[0]


class FusedMean(torch.autograd.Function):
    """Stands for a fused kernel, whose arithmetic no torch function shows."""

    @staticmethod
    def forward(context, losses):
        context.shape = losses.shape
        return torch.tensor(losses.detach().numpy().mean())

    @staticmethod
    def backward(context, gradient):
        return (gradient / context.shape.numel()).expand(context.shape)


def test_a_loss_that_cannot_be_watched_is_decided_by_gradients_or_else_only_logged():
    loss = lambda z, b: FusedMean.apply(token_losses(z, b))  # noqa: E731
    check_exact(loss, rows(), 3, in_model=True)
    with warnings_logged() as warnings:
        trainer = trainer_for(loss, rows(), data_section(3))
        trainer.fit()
    assert warnings == [] and "could not decide" in (trainer.run_dir / "train.log").read_text()


def test_a_penalty_on_the_weights_is_no_second_count():
    class Penalized(Trainer):
        def compute_loss(self, batch):
            penalty = sum(parameter.square().sum() for parameter in self.model.parameters())
            return cross_entropy(self.model(batch["x"]), batch["void"], ignore_index=255) + 0.1 * penalty

    with warnings_logged() as warnings:
        whole, cut = (trained(Penalized(Net(), rows(), config=settings(SGD, data_section(n)))) for n in (None, 1))
    assert relative_error(cut, whole) < 1e-6 and warnings == []


@pytest.mark.parametrize("in_model", [False, True])
def test_where_the_first_guess_is_right_the_check_changes_no_bit(in_model):
    """Here the true count is 5 targets a row, and the guess 6."""
    loss, data = MEANS["shifted"], rows((6,) * 18)
    stated = lambda z, b: Mean(loss(z, b), b["labels"].numel())  # noqa: E731
    checked = trainer_for(loss, data, data_section(4), dropout=0.3, in_model=in_model)
    unchecked = trainer_for(stated, data, data_section(4), dropout=0.3)
    assert torch.equal(trained(checked), trained(unchecked))
    assert checked.evaluate(data) == unchecked.evaluate(data)


def test_the_extra_passes_leave_the_models_buffers_and_attributes_alone():
    class Counting(Net):
        def __init__(self):
            super().__init__(MEANS["targets"])
            self.calls = 0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x, **batch):
            self.calls, _ = self.calls + 1, self.seen.add_(len(x))
            return super().forward(x, **batch)

    model = Counting()
    Trainer(model, rows(), config=settings(data_section(3))).fit()
    assert (model.calls, model.seen.item(), model.training) == (2, 6, True)


def test_watching_an_evaluation_keeps_the_fused_path_of_torchs_transformer():
    class Encoding(Trainer):
        def eval_step(self, batch):
            return {"loss": (states := self.model(batch["x"])).square().mean(), "states": states}

    set_seed(0)
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        expected = model(stacked(rows())["x"])
    assert torch.equal(Encoding(model, config=settings()).predict(rows())["states"], expected)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", ["class weights", "selected", "sum over batch size"])
def test_a_resume_in_the_midst_of_the_check_gives_the_same_bits(name):
    def run(folder, *stops):
        options = {"run": {"dir": folder}, "callbacks": [At(*stops)], "dropout": 0.2}
        return trainer_for(MEANS[name], LATE[18:] + LATE[:12], data_section(4), in_model=True, **options)

    run("broken", 1).fit()
    run("broken", 3).fit()
    assert torch.equal(trained(run("broken")), trained(run("whole")))


def test_the_log_names_the_rule_once():
    trainer = check_exact(MEANS["ignore index"], LATE, 2)
    assert (trainer.run_dir / "train.log").read_text().count("void other than 255") == 1


def test_bf16_and_compiled_models_are_checked_too(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    counter, real_compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: real_compile(model, backend=counter))
    torch.compiler.reset()
    for in_model in (False, True):
        check_exact(MEANS["ignore index"], LATE[12:], 1, 2e-2, in_model=in_model, compile=True, precision="bf16")
    assert counter.frame_count == 4  # each of the two models for training and for evaluation


def test_a_loss_function_that_the_user_compiled_still_runs():
    torch.compiler.reset()
    check_exact(torch.compile(MEANS["targets"], backend="eager", fullgraph=True), rows(), 3, reference=MEANS["targets"])


def masked_mean(logits, batch):
    """0 / 0 for a sample without targets."""
    return (logits.square().sum(2) * batch["mask"]).sum() / batch["mask"].sum()


def stated_masked_mean(logits, batch):
    return Mean(masked_mean(logits, batch), batch["mask"].sum())


def guarded_masked_mean(logits, batch):
    return (logits.square().sum(2) * batch["mask"]).sum() / max(batch["mask"].sum().item(), 1)


WITH_EMPTY = rows((3, 0, 6, 0, 0, 2) * 4)


@pytest.mark.parametrize("loss", [masked_mean, stated_masked_mean, guarded_masked_mean])
def test_a_micro_batch_of_weight_0_adds_nothing_even_if_its_gradient_is_nan(loss):
    check_exact(loss, WITH_EMPTY, 1, reference=masked_mean)


def positives(batch):
    return (batch["mask"].sum(1) == 6).sum()


def focal(logits, batch):
    """Every element adds to the sum, and only the positives are counted."""
    return logits.square().sum() / positives(batch).clamp(min=1)


def two_terms_over_positives(logits, batch):
    count = max(1, positives(batch).item())
    return logits.square().sum() / count + logits[batch["mask"].sum(1) == 6].abs().sum() / count


# In micro-batches of two: the first has no positives, and the second step has none at all.
FEW_POSITIVES = rows((1, 2, 6, 6, 6, 3, 1, 2, 3, 4, 5, 1, 6, 1, 2, 2, 6, 6))


@pytest.mark.parametrize(
    ("loss", "micro"),
    [
        (focal, 2),
        (focal, None),
        (lambda z, b: z.square().sum() / max(1, positives(b).item()), 2),
        (lambda z, b: z.square().sum() / max(1, positives(b)), 1),
        (two_terms_over_positives, 1),
        (two_terms_over_positives, 2),
    ],
)
def test_a_sum_counts_even_where_its_guarded_count_is_0(loss, micro):
    check_exact(loss, FEW_POSITIVES, micro)


def shares(batch):
    """Weights that add up to less than 1 in some micro-batches."""
    return batch["mask"].sum(1).square() / 60


def weighted_total(logits, batch):
    return (logits.square().sum((1, 2)) * shares(batch)).sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, b: z.square().sum() / positives(b).clamp_(min=1),
        lambda z, b: 3 - focal(z, b),
        lambda z, b: z.square().sum() if (count := positives(b)) == 0 else z.square().sum() / count,
        lambda z, b: weighted_total(z, b) / shares(b).sum().clamp(min=1),
        lambda z, b: weighted_total(z, b) / max(shares(b).sum().item(), 1),
        lambda z, b: weighted_total(z, b) / shares(b).sum().item(),
        lambda z, b: weighted_total(z, b) / count if (count := shares(b).sum()) > 0 else z.sum() * 0,
        lambda z, b: token_losses(z, b).sum() / b["mask"].sum().clamp(min=10),
    ],
)
def test_a_count_below_its_guard_is_exact(loss):
    check_exact(loss, rows((6, 6, 4, 6, 6, 5) * 2 + (1, 2, 3, 3, 6, 6)), 2)


def test_a_penalty_beside_a_guarded_count_of_0_is_counted_once():
    class Penalized(Trainer):
        def compute_loss(self, batch):
            return focal(self.model(batch["x"]), batch) + sum(p.square().sum() for p in self.model.parameters())

    data, unshuffled = rows((6, 6, 4, 6, 6, 5) * 2 + (1, 2, 3, 3, 6, 6)), {"data": {"batch_size": 6, "shuffle": False}}
    whole, cut = Gradients(), Gradients()
    with warnings_logged() as warnings:
        for micro, gradients in ((None, whole), (2, cut)):
            Penalized(
                Net(), data, config=settings(FROZEN, unshuffled, data_section(micro)), callbacks=[gradients]
            ).fit()
    assert max(map(relative_error, cut.steps, whole.steps)) < 1e-5 and warnings == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, b: z[b["mask"].bool()].square().mean(0).mean(),
        lambda z, b: z.flatten(0, 1).square().mean(0).sum() + (z.abs().sum(0) / len(z)).mean(),
        lambda z, b: z.norm() ** 2 / len(z) + z.norm(p=1) / len(z),
    ],
)
def test_a_mean_that_is_taken_in_two_operations_is_exact(loss):
    check_exact(loss, LATE[12:], 4)


def vector_of_losses(logits, batch):
    parts = torch.zeros(2)
    parts[0] = cross_entropy(logits, batch["labels"])
    parts[1] += cross_entropy(-logits, batch["labels"])
    return (parts * torch.tensor([0.5, 2.0]) + 1).sum()


def by_time(logits, batch):
    return logits[:, :4].transpose(0, 1).cumsum(0).square().mean()  # as many steps as the first part has samples


@pytest.mark.parametrize(
    ("loss", "micro"),
    [
        (vector_of_losses, 4),
        (by_time, 4),
        (lambda z, b: (z.square().sum((1, 2)) * (shares(b) / shares(b).sum())).sum(), 1),
    ],
)
def test_unusual_ways_to_write_a_mean_are_exact(loss, micro):
    check_exact(loss, LATE[12:], micro)


def test_a_limit_on_the_width_counts_once_the_batches_reach_it():
    def padding(samples):
        width = max(int(sample["mask"].sum()) for sample in samples)
        return {key: value[:, :width] for key, value in stacked(samples).items() if value.ndim > 1}

    class Truncating(Trainer):
        def compute_loss(self, batch):
            return cross_entropy(self.model(batch["x"][:, :4]), batch["labels"][:, :4])

    data, unshuffled = rows((1, 2, 3) * 4 + (6, 6, 2, 1, 5, 3)), {"data": {"batch_size": 6, "shuffle": False}}
    config, gradients = settings(FROZEN, unshuffled, data_section(2)), Gradients()
    Truncating(Net(), data, config=config, collate_fn=padding, callbacks=[gradients]).fit()
    expected = plain(lambda z, b: cross_entropy(z[:, :4], b["labels"][:, :4]), data[12:])[1]
    assert relative_error(gradients.steps[-1], expected) < 1e-5


def test_the_count_is_found_in_a_batch_that_is_an_object():
    class Graphs:
        def __init__(self, samples):
            self.x, self.y = (torch.cat([each[key][each["mask"] > 0] for each in samples]) for key in ("x", "labels"))

        def to(self, device):
            return self

    class Nodes(Trainer):
        def compute_loss(self, batch):
            return F.cross_entropy(self.model(batch.x), batch.y)

    config, gradients = settings(FROZEN, {"data": {"batch_size": 6}}, data_section(2)), Gradients()
    Nodes(Net(), rows(), config=config, collate_fn=Graphs, callbacks=[gradients]).fit()
    assert relative_error(gradients.steps[0], plain(MEANS["targets"], rows())[1]) < 1e-5


def with_a_rare_term(logits, batch):
    loss, is_short = F.cross_entropy(logits[:, 0], batch["class"]), batch["mask"].sum(1) == 1
    return loss + logits[is_short].square().mean() if is_short.any() else loss


@pytest.mark.parametrize(
    ("loss", "micro", "words"),
    [
        (lambda z, b: z.square().mean() * len(z), 4, "it is a sum"),
        (lambda z, b: z.square().sum() / (positives(b) + 1), 2, "plus a constant"),
        (with_a_rare_term, 2, "different counts"),
        (lambda z, b: z[:, 0].square().mean(0).sqrt().mean(), 1, "statistic of the batch"),
    ],
)
def test_the_warning_names_the_cause(loss, micro, words):
    with warnings_logged() as warnings:
        trainer_for(loss, LATE, data_section(micro)).fit()
    assert len(warnings) == 1 and words in warnings[0]


def test_the_cache_in_a_models_output_is_no_metric():
    from transformers.modeling_outputs import CausalLMOutputWithPast

    with warnings_logged() as warnings:
        trainer_for(lambda z, b: CausalLMOutputWithPast(z.mean(), z, object()), rows()).fit()
    assert warnings == []


def selected_or(nothing):
    def loss(logits, batch):
        chosen = batch["mask"].sum(1) == 6
        return logits[chosen].square().mean() if chosen.any() else nothing(logits)

    return loss


@pytest.mark.parametrize("nothing", [lambda z: z.sum() * 0, lambda z: 0.0 * z.mean()])
def test_a_first_micro_batch_without_a_loss_does_not_hide_the_count(nothing):
    check_exact(selected_or(nothing), rows((1, 2, 6, 6, 6, 3) * 3), 2)


def test_mixing_positions_is_not_taken_for_mixing_samples_when_they_are_equally_many():
    def loss(logits, batch):
        by_time = logits.transpose(0, 1).cumsum(0).softmax(0).permute(1, 0, 2)
        pairs = (logits[:, :, None] - logits[:, None]).square().mean((1, 2, 3))
        own = logits.permute(1, 0, 2).roll(1, 0).mean(0).exp().mean(1) + logits.mean(1).exp().topk(2).values.sum(1)
        return (by_time[:, 0, 0] + pairs + own - logits.square().mean()).mean()

    with warnings_logged() as warnings:
        trainer_for(loss, LATE, {"data": {"batch_size": 12, "micro_batch_size": 6}}).fit()
    assert warnings == []


@on_standin
def test_after_the_check_a_step_reads_nothing_from_the_device():
    for loss, reference in [
        (stated_masked_mean, masked_mean),
        (MEANS["class weights"], None),
        (MEANS["masked in place"], None),
        (focal, None),
    ]:
        reads, gradients = StepReads(), Gradients()
        trainer_for(loss, WITH_EMPTY, data_section(2), callbacks=[reads]).fit()
        assert reads.during([3, 4]) == {}
        trainer_for(loss, WITH_EMPTY[:18], FROZEN, data_section(1), callbacks=[gradients]).fit()
        assert relative_error(gradients.steps[-1], plain(reference or loss, WITH_EMPTY[12:18])[1]) < 1e-5


def with_scores(logits, batch):
    whole = (batch["mask"].sum(1) == 6).float()
    tokens = batch["mask"].sum()
    first = (batch["labels"] == 1).sum() / tokens
    return {
        "loss": Mean(cross_entropy(logits, batch["labels"]), tokens),
        "whole": Mean(whole.mean(), len(whole)),
        "first": first,
    }


def check_means(micro):
    trainer, batch = trainer_for(with_scores, rows(), FROZEN, data_section(micro)), stacked(rows())
    trainer.fit()
    expected = {"loss": plain(MEANS["targets"], rows())[0], "whole": 1 / 3, "first": (batch["labels"] == 1).sum() / 23}
    assert trainer.evaluate(rows()) == pytest.approx({key: float(value) for key, value in expected.items()})
    if distributed.is_main():
        assert curve(trainer.run_dir, "whole")[1] == pytest.approx(1 / 3)


@pytest.mark.parametrize("micro", [None, 1, 4])
def test_each_mean_is_averaged_by_its_own_weight(micro):
    check_means(micro)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z, b: {"loss": Mean(z.mean(), 1), "weight": 2}, "only once"),
        (lambda z, b: Mean(z.mean(), -1), "0 or more"),
        (lambda z, b: {"loss": z.mean(), "score": Mean(z, 1)}, "Mean 'score' is a tensor of shape"),
        (lambda z, b: {"loss": z.mean(), "score": Mean(0.5, b["mask"])}, "weight of the Mean 'score'"),
    ],
)
def test_a_mean_that_is_wrongly_made_is_refused(loss, message):
    with pytest.raises(AccelTrainerError, match=message):
        trainer_for(loss, rows()).fit()


class TwoCounts(Trainer):
    def train_step(self, batches):
        tokens, samples, parts = self.global_sum(lambda batch: [batch["mask"].sum(), len(batch["x"]), 1], batches)

        def loss(batch):
            logits = self.model(batch["x"])
            by_token = cross_entropy(logits, batch["labels"], reduction="sum") / tokens
            by_sample = F.cross_entropy(logits[:, 0], batch["class"], reduction="sum") / samples
            return Mean(parts * (by_token + by_sample), 1)

        self.optimize(loss, batches)


def check_two_counts():
    for data in (rows(), rows((2, 5, 6)), rows((4,))):  # on two processes, the last two need dummy batches
        gradients = Gradients()
        with warnings_logged() as warnings:
            trainer = TwoCounts(Net(), data, config=settings(FROZEN, data_section(1)), callbacks=[gradients])
            trainer.fit()
        loss, gradient = plain(OTHERS["different counts"], data)
        assert relative_error(gradients.steps[0], gradient) < 1e-5 and warnings == []
        assert not distributed.is_main() or curve(trainer.run_dir)[1] == pytest.approx(loss)


def test_several_denominators_are_exact_with_global_sum():
    check_two_counts()
    with pytest.raises(AccelTrainerError, match="call it from train_step"):
        TwoCounts(Net(), config=settings()).global_sum(len, [])


def on_several_processes(sharded):
    if sharded:
        turn_on_fsdp2()
    for name in ("ignore index", "selected"):
        check_exact(MEANS[name], LATE[12:25], 2, in_model=True)  # the last step has one sample, and a dummy
        check_exact(MEANS[name], rows((2,)), None)
    check_exact(masked_mean, WITH_EMPTY[:18], 1)
    check_exact(focal, FEW_POSITIVES[:12], 2)
    check_exact(selected_or(lambda z: z.sum() * 0), rows((1, 2, 3, 3, 6, 6, 6, 1, 1, 1, 1, 6)), 1)
    check_means(2)
    check_two_counts()
    with warnings_logged() as warnings:
        trainer_for(OTHERS["compares samples"], rows(), in_model=True).fit()
    return warnings


@pytest.mark.parametrize("sharded", [False, True])
def test_processes_share_one_verdict(sharded):
    first, second = run_processes(on_several_processes, sharded)
    assert len(first) == 1 and "compares samples" in first[0] and second == []
