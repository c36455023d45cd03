from collections import Counter
from itertools import count

import pytest
import torch

from accel_trainer import AccelTrainerError, Trainer
from accel_trainer.data.mixture import Mixture
from tests.data.helpers import (
    CountsEpochs,
    Plain,
    evaluated,
    flat,
    resumed_every,
    rows,
    stored,
    take,
    training_data,
    warnings_in,
)
from tests.support.standin import StepReads, on_standin
from tests.support.toys import SGD, At, Tagger, pad, records, settings, texts, trained

FILLED = {"batch_tokens": 40, "pack": True, "group_lengths": False}


def mixture(large=list, small=list, by="samples"):
    """The large source has the ids below 1000."""
    return Mixture({"large": large(rows(75)), "small": small(rows(10, 1000))}, {"large": 3, "small": 1}, by)


@pytest.mark.parametrize("kind", [list, CountsEpochs])
def test_shares_hold_in_every_batch_and_an_epoch_reads_the_slowest_source_once(kind):
    feed = training_data(mixture(kind, kind), batch_size=4)
    steps = take(feed, epochs=2)
    assert [sum(i >= 1000 for i in step) for step in steps] == [1] * 50
    large, small = [i for i in flat(steps) if i < 1000], [i for i in flat(steps) if i >= 1000]
    assert sorted(large[:75]) == sorted(large[75:]) == list(range(75)) and large[:75] != large[75:]
    assert all(len(set(small[start : start + 10])) == 10 for start in range(0, 50, 10))
    assert feed.metrics() == {
        "mixture/large/share": 0.75,
        "mixture/large/passes": 2,
        "mixture/small/share": 0.25,
        "mixture/small/passes": 5,
    }


@pytest.mark.parametrize("kind", [list, Plain])
def test_shares_by_tokens_count_lengths(kind):
    sources = {"long": kind(rows(50, length=lambda i: 20 + i % 9)), "short": kind(rows(7, 1000, lambda i: 2))}
    feed = training_data(Mixture(sources, {"long": 0.8, "short": 0.2}, by="tokens"), batch_size=8)
    tokens = Counter()
    for i in flat(take(feed, 40)):
        tokens[i < 1000] += 20 + i % 9 if i < 1000 else 2
    assert feed.metrics()["mixture/long/share"] == tokens[True] / tokens.total() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("kinds", "config", "every"),
    [
        ((list, list), {"batch_size": 7}, 1),
        ((CountsEpochs, list, "tokens"), {"batch_tokens": 60}, 1),
        ((Plain, CountsEpochs), FILLED, 1),
        ((list, CountsEpochs), {"batch_size": 20, "num_workers": 1, "stream_workers": 2}, 4),
    ],
)
def test_a_mixture_resumes_exactly_with_its_metrics(kinds, config, every, caplog):
    feeds = []

    def make():
        feeds.append(training_data(mixture(*kinds), **config))
        return feeds[-1]

    assert take(make(), epochs=2) == resumed_every(every, make, 2)
    assert feeds[0].metrics() == feeds[-1].metrics()
    assert all(Plain in kinds and text.startswith("Replaying") for text in warnings_in(caplog))


@pytest.mark.parametrize("config", [{"batch_size": 7}, {"batch_tokens": 60}, FILLED])
def test_the_steps_of_a_mixture_of_datasets_are_known_in_advance(config):
    feed = training_data(mixture(by="tokens"), **config)
    assert feed.source.steps_in(3) == len(take(feed, epochs=3))
    assert training_data(mixture(Plain), **config).source.steps_in(3) is None


def test_the_steps_of_a_large_mixture_are_extrapolated(monkeypatch):
    monkeypatch.setattr("accel_trainer.data.mixing._MOST_SAMPLES_SIMULATED", 50)
    assert training_data(mixture(), batch_size=4).source.steps_in(1000) == pytest.approx(25_000, rel=0.01)


def test_weights_may_change_between_epochs_only():
    def changed():
        return training_data(Mixture(mixture().sources, {"large": 1, "small": 1}), batch_size=4)

    feed = training_data(mixture(), batch_size=4)
    take(feed, 3)
    with pytest.raises(AccelTrainerError, match="the mixture cannot change"):
        changed().load_state_dict(stored(feed))
    take(feed, epochs=1)
    (second := changed()).load_state_dict(stored(feed))
    assert [sum(i >= 1000 for i in step) for step in take(second, 20)] == [2] * 20


def test_an_endless_generator_goes_on_in_a_second_fit_and_a_finite_one_cannot_start_over():
    def endless():
        return Mixture(
            {"a": ({"input_ids": [i]} for i in count()), "b": rows(5, 1000), "off": None}, {"a": 1, "b": 1, "off": 0}
        )

    first = training_data(data := endless(), batch_size=4)
    taken = take(first, 5)
    (second := training_data(data, batch_size=4, micro_batch_tokens=12)).load_state_dict(first.state_dict())
    taken += take(second, 40)
    assert list(map(set, taken)) == list(map(set, take(training_data(endless(), batch_size=4), 45)))
    with pytest.raises(AccelTrainerError, match="'small' ran out and cannot start over"):
        take(training_data(mixture(small=iter)), epochs=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([rows(2)]), "named sources"),
        (lambda: Mixture({"a": rows(2)}, {"b": 1}), "one entry for each"),
        (lambda: Mixture({"a": rows(2)}, {"a": float("nan")}), "0 or more"),
        (lambda: Mixture({"a": rows(2)}, {"a": 0}), "all 0"),
        (lambda: Mixture({"a": rows(2)}, by="words"), "samples"),
        (lambda: training_data(Mixture({"a": []})), "'a' is empty"),
        (lambda: take(training_data(Mixture({"a": Plain([])})), 1), "'a' is empty"),
        (lambda: training_data(Mixture({"a": mixture()})), "outer one"),
        (lambda: training_data(mixture(), split_by_process=True), "split_by_process"),
        (lambda: evaluated(mixture()), "named sets"),
    ],
)
def test_a_bad_mixture_is_refused(make, message):
    with pytest.raises(AccelTrainerError, match=message):
        make()


def test_a_trainer_logs_the_shares_and_resumes_to_the_same_bits():
    def trainer(folder, *callbacks):
        data = Mixture({"a": texts([3] * 12), "b": texts([5] * 2)}, {"a": 0.75, "b": 0.25})
        config = settings(SGD, dir=folder, schedule={"name": "cosine"}, data={"batch_size": 4}, train={"max_epochs": 2})
        return Trainer(Tagger(), data, config=config, collate_fn=pad, callbacks=callbacks)

    expected = trained(whole := trainer("whole"))
    last = records(whole.run_dir)[-1]
    assert (last["step"], last["mixture/b/share"], last["mixture/b/passes"]) == (8, 0.25, 4)
    trainer("broken", At(5)).fit()
    assert torch.equal(trained(trainer("broken")), expected)


@on_standin
def test_a_mixture_with_a_stream_worker_reads_nothing_back_from_the_device():
    data, steps = Mixture({"a": texts([3] * 12), "b": Plain(texts([5] * 4))}), StepReads()
    config = settings(
        schedule={"name": "constant"}, data={"batch_size": 4, "stream_workers": 1}, eval={"max_samples": 3}
    )
    state = Trainer(Tagger(), data, Plain(texts([4] * 9)), config=config, collate_fn=pad, callbacks=[steps]).fit()
    assert (state.samples_seen, state.tokens_seen) == (23, 12 * 3 + 11 * 5)
    assert steps.during([3, 4]) == {}
