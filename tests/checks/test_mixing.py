"""From one call of a loss function, the start-up check sees whether its samples affect each other."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from accel_trainer.optimization.weighting import owners
from accel_trainer.optimization.weighting.terms import Origin
from accel_trainer.optimization.weighting.tracing import LossTracer
from tests.checks.jobs import Net, rows, stacked, trainer_for, warnings_logged


def mixes(loss, batch):
    tracer = LossTracer(batch, len(batch["x"]))
    with tracer.watching([]):
        value = loss(batch)
    return any(term.origin & (Origin.MIXED | Origin.PAIRS) for term in tracer.arithmetic.terms_of(value))


def losses(logits, batch):
    return F.cross_entropy(logits[:, 0], batch["class"], reduction="none")


def others(tensor):
    return torch.arange(len(tensor)).roll(1)


def sample_of_each_position(logits):
    return torch.arange(len(logits)).repeat_interleave(logits.shape[1])


def barlow_twins(z, b):
    first, second = (F.batch_norm(z[:, view], None, None, training=True) for view in (0, 1))
    return ((first.T @ second).div_(len(z)) - torch.eye(5)).pow_(2).sum()


def expert_balance(z, b):
    shares = z.reshape(-1, 5).softmax(-1)
    return z.square().mean() + (F.one_hot(shares.argmax(-1), 5).float().mean(0) * shares.mean(0)).sum()


def simclr(z, b):
    views = F.normalize(torch.cat([z[:, 0], z[:, 1]]))
    scores = (views @ views.T).masked_fill(torch.eye(len(views), dtype=torch.bool), -1e9)
    return F.cross_entropy(scores, torch.arange(len(views)).roll(len(z)))


def prototypes(z, b):
    members = F.one_hot(b["class"] // 9, 2).float()
    return F.cross_entropy(-torch.cdist(z[:, 1], members.T @ z[:, 0]), b["class"] % 2)


def hard_examples(z, b):
    each = losses(z, b)
    return each[each.argsort()[1:]].mean()


MIXING = {
    "pairwise differences": lambda z, b: F.softplus(z[:, 0, 0, None] - z[None, :, 0, 0]).mean(),
    "entropy of the mean": lambda z, b: z.square().mean() + torch.special.entr(z[:, 0].softmax(-1).mean(0)).sum(),
    "cox": lambda z, b: z[:, 0, 0][b["class"].argsort()].logcumsumexp(0).mean(),
    "rolled negatives": lambda z, b: F.softplus((z[:, 0] * z[:, 1].roll(1, 0)).sum(-1)).mean(),
    "top k": lambda z, b: z.square().flatten().topk(len(z)).values.mean(),
    "centered": lambda z, b: (z[:, 0, 0] * (b["x"][:, 0, 0] - b["x"][:, 0, 0].mean())).mean(),
    "class weights": lambda z, b: F.cross_entropy(z[:, 0], b["class"], weight=1 / (b["class"].bincount(None, 5) + 1)),
    "maximum": lambda z, b: losses(z, b).max(),
    "median": lambda z, b: losses(z, b).median(),
    "plus the spread": lambda z, b: losses(z, b).mean() + 0.5 * losses(z, b).std(),
    "norm": lambda z, b: torch.linalg.norm(z[:, 0]) / len(z),
    "singular values": lambda z, b: torch.linalg.svdvals(z[:, 0]).sum() / len(z),
    "divided by a detached spread": lambda z, b: (z / z.detach().std()).square().mean(),
    "targets divided by their maximum": lambda z, b: F.mse_loss(z[..., :4], b["x"] / b["x"].max()),
    "distance from the maximum": lambda z, b: (z - z.max()).square().mean(),
    "barlow twins": barlow_twins,
    "vicreg": lambda z, b: F.mse_loss(z[:, 0], z[:, 1]) + F.relu(1 - z[:, 0].var(0).sqrt()).mean(),
    "expert balance": expert_balance,
    "distance of means": lambda z, b: F.mse_loss(z[:, 0].mean(0), z[:, 1].mean(0)),
    "a count for each column": lambda z, b: ((z[..., 0] * b["mask"]).sum(0) / b["mask"].sum(0)).mean(),
    "indexed negatives": lambda z, b: F.cosine_similarity(z[:, 0], z[:, 1].detach()[others(z)]).mean(),
    "selected negatives": lambda z, b: F.triplet_margin_loss(z[:, 0], z[:, 1], z[:, 1].index_select(0, others(z))),
    "neighbours": lambda z, b: (z[1:] - z[:-1]).abs().mean(),
    "flattened and centered": lambda z, b: (z.view(-1, 5) - z.view(-1, 5).mean(0)).square().mean(),
    "pairs of positions": lambda z, b: torch.einsum("id,jd", *[z[b["mask"].bool()]] * 2).exp().mean(),
    "a loop over pairs": lambda z, b: sum(F.softplus(i - j) for i in z[:, 0, 0] for j in z[:, 0, 0]) / len(z) ** 2,
    "hard examples": hard_examples,
    "simclr": simclr,
    "prototypes": prototypes,
}


def stable_softmax(z, b):
    shifted = z[:, 0] - z.max()
    return (shifted.exp().sum(1, keepdim=True).log() - shifted).gather(1, b["class"][:, None]).mean()


def attention_within_samples(z, b):
    samples, states = sample_of_each_position(z), z.flatten(0, 1)
    scores = states @ states.T + torch.where(samples[:, None] == samples, 0.0, -1e9)
    return (scores.softmax(-1) @ states).view(len(z), -1).square().mean()


def sorted_and_unsorted(z, b):
    order = b["mask"].sum(1).argsort()
    return (z[order].tanh()[order.argsort()] * z).mean()


APART = {
    "stable softmax": stable_softmax,
    "shifted logits": lambda z, b: F.cross_entropy(z[:, 0] - z.max(), b["class"]),
    "padded again": lambda z, b: (z * nn.utils.rnn.pad_sequence(list(z), batch_first=True)).mean(),
    "attention within samples": attention_within_samples,
    "sorted and unsorted": sorted_and_unsorted,
    "pooling by a matrix": lambda z, b: (
        (F.one_hot(sample_of_each_position(z)).T.float() @ z.flatten(0, 1)).exp().mean()
    ),
    "diagonal": lambda z, b: (z[:, 0] @ z[:, 1].T).diag().exp().mean(),
    "masked to the diagonal": lambda z, b: ((z[:, 0] @ z[:, 1].T) * torch.eye(len(z))).sum(1).exp().mean(),
    "normalized mask": lambda z, b: (z[..., 0].square() * (b["mask"] / b["mask"].float().mean())).mean(),
    "spread within a sample": lambda z, b: z.view(-1, 5).max(1).values.view(len(z), -1).std(1).mean(),
    "linear in other samples": lambda z, b: (z[:, 0] - 2 * z[others(z), 1]).mean(),
    "trimmed": lambda z, b: z[:, : b["mask"].sum(1).max()].square().mean(),
    "filled with the minimum": lambda z, b: torch.where(b["mask"].bool(), z[..., 0], z.min() - 1).amax(1).mean(),
    "last positions": lambda z, b: z[b["mask"].bool()][b["mask"].sum(1).cumsum(0) - 1].square().mean(),
    "split by length": lambda z, b: sum(e.std() for e in z[b["mask"].bool()].split(b["mask"].sum(1).tolist())) / len(z),
    "times 0": lambda z, b: (z + 0 * z.mean()).square().mean(),
    "two views in one pass": lambda z, b: F.mse_loss(*torch.cat([z[:, 0], z[:, 1]]).tanh().chunk(2)),
    "a cap that does not act": lambda z, b: z.square().mean().clamp(max=100),
    "logged statistics": lambda z, b: (z.std().item(), (z - z.mean(0)).abs().max(), z.square().mean())[-1],
}


@pytest.mark.parametrize("name", MIXING | APART)
@pytest.mark.parametrize("samples", [3, 5, 6])  # 5 and 6 are also the sizes of other dimensions
def test_only_a_loss_that_mixes_samples_is_found(name, samples):
    model, loss = Net(), (MIXING | APART)[name]
    assert mixes(lambda batch: loss(model(batch["x"]), batch), stacked(rows()[:samples])) == (name in MIXING)


@pytest.mark.parametrize("name", ["maximum", "expert balance", "indexed negatives"])
def test_a_loss_that_mixes_samples_gets_one_warning(name):
    with warnings_logged() as warnings:
        trainer_for(MIXING[name], rows(), {"data": {"micro_batch_size": 5}}).fit()
    assert len(warnings) == 1 and "compares samples" in warnings[0]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.Dropout(), nn.GELU())
        self.attention = nn.TransformerEncoderLayer(4, 2, 8)
        self.recurrent, self.head = nn.GRU(4, 4, 3, batch_first=True), nn.Linear(4, 5)

    def forward(self, x):
        states = checkpoint(self.attention, self.convolution(x).transpose(0, 1), use_reentrant=False).transpose(0, 1)
        return self.head(self.recurrent(states)[0])


def mixup(model, batch):
    x, order = batch["x"], others(batch["x"])
    logits = model(0.7 * x + 0.3 * x[order])
    return (0.7 * losses(logits, batch) + 0.3 * losses(logits, {"class": batch["class"][order]})).mean()


def cutmix(model, batch):
    x, order = batch["x"], others(batch["x"])
    x[:, :2] = x[order, :2]
    targets = F.one_hot(batch["class"], 5).float()
    return F.cross_entropy(model(x)[:, 0], torch.lerp(targets, targets[order], 0.3))


def mixup_of_pseudo_labels(model, batch):
    with torch.no_grad():
        targets = model(batch["x"]).softmax(-1)
    return F.mse_loss(model(batch["x"].lerp(batch["x"].flip(0), 0.3)), 0.7 * targets + 0.3 * targets.flip(0))


def gradient_penalty(model, batch):
    x = batch["x"].requires_grad_()
    (slopes,) = torch.autograd.grad(model.head(x).tanh().sum(), x, create_graph=True)
    return (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def shared_grid(model, batch):
    return (model(batch["x"]) * model.head(batch["grid"][0])).mean()


def running_center(model, batch):
    logits, center = model(batch["x"]), torch.zeros(5)
    center.lerp_(logits.detach().mean((0, 1)), 0.1)
    return (logits - center).square().mean()


@pytest.mark.parametrize("loss", [mixup, cutmix, mixup_of_pseudo_labels, gradient_penalty, shared_grid, running_center])
def test_augmentation_and_layers_with_batch_statistics_are_not_reported(loss):
    model = Layers()
    assert not mixes(lambda batch: loss(model, batch), stacked(rows()[:3]) | {"grid": torch.ones(3, 6, 4)})


def test_samples_are_followed_through_the_layers_of_torch():
    model = Layers()
    assert mixes(lambda batch: MIXING["vicreg"](model(batch["x"]), batch), stacked(rows()[:3]))


def test_an_owner_map_moves_as_the_elements_do():
    moves = [
        lambda x, n: x.transpose(0, -1),
        lambda x, n: x.reshape(-1, x.shape[-1]),
        lambda x, n: x.reshape(x.shape[::-1]),
        lambda x, n: x.unsqueeze(n),
        lambda x, n: torch.roll(x, 1, n),
        lambda x, n: x.flip(n),
        lambda x, n: x.index_select(n, torch.tensor([0, x.shape[n] - 1, 0])),
        lambda x, n: x[..., torch.arange(x.shape[-1]) % 2 == 0],
        lambda x, n: x[None, : max(len(x) - 1, 1)],
        lambda x, n: torch.cat([x, x], n),
        lambda x, n: torch.stack([x, x], dim=n),
        lambda x, n: x.repeat_interleave(2, n),
    ]

    class Comparing(torch.overrides.TorchFunctionMode):
        """Each element's value is its owner."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result, name = func(*args, **(kwargs or {})), func.__name__.strip("_")
            if name in owners.MOVING:
                found = owners.moved(name, func, args, kwargs or {}, result, owners.compact)
                assert torch.equal(found.expand_as(result), result), name
            return result

    generator = random.Random(0)
    for _ in range(100):
        x = owners.by_row(3, 3).expand(3, 2, 4).contiguous()
        with Comparing():
            for move in generator.choices(moves, k=4):
                x = move(x, generator.randrange(x.ndim))
