import pytest
import torch

from accel_trainer import AccelTrainerError, Trainer, distributed
from tests.support.processes import run_processes
from tests.support.toys import (
    SGD,
    At,
    Recording,
    Regressor,
    Tagger,
    mlp,
    pad,
    points,
    relative_error,
    settings,
    texts,
    trained,
)


class Stream:
    def __init__(self, samples):
        self.samples, self.read = samples, 0

    def __iter__(self):
        for sample in self.samples:
            self.read += 1
            yield sample


class StatefulStream(Stream):
    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < len(self.samples):
            self.at, self.read = self.at + 1, self.read + 1
            yield self.samples[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def train_on_streams():
    counted = Recording(
        mlp(), Stream(points(11)), config=settings(SGD, data={"batch_size": 5}, train={"max_epochs": 2})
    )
    lengths = [1 + 7 * i % 12 for i in range(300)]
    config = settings(SGD, data={"batch_tokens": 24, "micro_batch_tokens": 12})
    budgeted = Trainer(Tagger(), Stream(texts(lengths)), config=config, collate_fn=pad)
    results = trained(counted), trained(budgeted)
    return results, counted.seen, budgeted.state.samples_seen, counted.evaluate(Stream(points(7)))["loss"]


def test_two_processes_see_a_stream_once_in_the_same_global_batches():
    expected, seen, samples, loss = train_on_streams()
    assert seen == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]] * 2 and samples == 300
    for results, _, shared_samples, shared_loss in run_processes(train_on_streams):
        assert all(relative_error(a, b) < 1e-5 for a, b in zip(results, expected, strict=True))
        assert shared_samples == 300 and shared_loss == pytest.approx(loss, rel=1e-5)


def train_on_split_streams():
    def trainer(folder, shares, *callbacks):
        stream = StatefulStream([points(9)[i] for i in shares[distributed.rank()]])
        config = settings(SGD, dir=folder, data={"batch_size": 4, "split_by_process": True})
        return Regressor(mlp(), stream, config=config, callbacks=callbacks)

    uneven, empty = [range(7), [7, 8]], [[], range(9)]
    trainer("broken", uneven, At(2)).fit()
    whole = trainer("uneven", uneven)
    loss = whole.evaluate(Stream([points(9)[i] for i in uneven[distributed.rank()]]))["loss"]
    return trained(whole), trained(trainer("broken", uneven)), trained(trainer("empty", empty)), loss


def test_streams_that_are_already_split_may_be_uneven_or_empty():
    def reference(batches):
        loader = torch.utils.data.DataLoader(points(9), batch_sampler=batches)
        return trained(Regressor(mlp(), loader, config=settings(SGD)))

    for uneven, resumed, empty, loss in run_processes(train_on_split_streams):
        assert relative_error(uneven, reference([[0, 1, 7, 8], [2, 3], [4, 5], [6]])) < 1e-5
        assert relative_error(empty, reference([[0, 1], [2, 3], [4, 5], [6, 7], [8]])) < 1e-5
        assert torch.equal(resumed, uneven)
        assert loss == pytest.approx(Regressor(mlp(), config=settings()).evaluate(points(9))["loss"], rel=1e-5)


def hugging_face_stream(samples, shuffled=False):
    import datasets

    rows = [{"x": s["x"].tolist(), "y": s["y"].tolist(), "id": s["id"], "name": s["name"]} for s in samples]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=1, buffer_size=8) if shuffled else stream


@pytest.mark.parametrize(
    ("make", "workers", "replays"),
    [
        (Stream, 0, True),
        (StatefulStream, 2, False),
        (hugging_face_stream, 0, False),
        (lambda samples: hugging_face_stream(samples, shuffled=True), 0, True),
    ],
)
def test_a_stream_resumes_exactly_and_says_when_it_replays(make, workers, replays):
    def trainer(folder, *callbacks):
        config = settings(SGD, dir=folder, data={"batch_size": 4, "num_workers": workers}, train={"max_epochs": 3})
        return Recording(mlp(0.2), make(points(30)), config=config, callbacks=callbacks)

    expected = trained(trainer("whole"))
    for stop in (3, 4, 8, 13):
        trainer("broken", At(stop)).fit()
    resumed = trainer("broken")
    assert torch.equal(trained(resumed), expected)
    assert ("Replaying" in (resumed.run_dir / "train.log").read_text()) == replays


def test_a_stream_with_state_is_not_read_from_its_start_again():
    stream, config = StatefulStream(texts([3] * 600)), settings(SGD, dir="run", data={"batch_tokens": 6})
    Trainer(Tagger(), stream, config=config, collate_fn=pad, callbacks=[At(270)]).fit()
    stream = StatefulStream(stream.samples)
    assert Trainer(Tagger(), stream, config=config, collate_fn=pad).fit().samples_seen == 600
    assert stream.read < 100


def test_a_generator_goes_on_in_a_second_fit_but_has_no_second_epoch():
    config = settings(SGD, data={"batch_size": 2}, train={"max_epochs": 2})
    trainer = Recording(mlp(), iter(points(6)), config=config, callbacks=[At(1)])
    trainer.fit()
    with pytest.raises(AccelTrainerError, match="only once"):
        trainer.fit()
    assert trainer.seen == [[0, 1], [2, 3], [4, 5]]


def test_a_schedule_that_needs_a_horizon_is_refused_on_a_stream():
    with pytest.raises(AccelTrainerError, match=r"train\.max_steps.* or schedule\.total_steps"):
        Regressor(mlp(), Stream(points(4)), config=settings()).fit()


def test_a_stream_that_cannot_load_its_own_state_is_replayed(caplog):
    class Brittle:
        position = 0

        def __iter__(self):
            for self.position, sample in enumerate(points(24), start=1):
                yield sample

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            if state["position"]:
                raise IndexError("list index out of range")

    def make(folder, *callbacks):
        config = settings(data={"batch_size": 4}, schedule={"name": "constant"}, dir=folder)
        return Regressor(mlp(), Brittle(), config=config, callbacks=callbacks)

    make("stopped", At(3)).fit()
    assert torch.equal(trained(make("stopped")), trained(make("whole")))
    assert "Replaying" in caplog.text and "IndexError" in caplog.text
