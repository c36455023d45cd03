"""`data.micro_batch_size=auto`, on a model that runs out of memory above a size."""

import pytest
import torch

from accel_trainer import AccelTrainerError, Trainer, distributed
from tests.support.processes import Job, run_processes
from tests.support.toys import SGD, At, Tagger, pad, records, relative_error, settings, texts, trained


class Cramped(Tagger):
    def __init__(self, room):
        super().__init__()
        self.room, self.failures = room, 0

    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels)
        if input_ids.numel() > self.room:
            self.failures += 1
            raise torch.OutOfMemoryError("out of memory")
        return output


class Counting(Trainer):
    def train_step(self, batches):
        self.log({"micro_batches": len(batches)})
        super().train_step(batches)


def trainer(folder, room, *callbacks, size="auto", workers=0):
    samples = texts([4] * 16 + [9] * 8 + [4] * 8)
    data = {
        "batch_size": 8,
        "shuffle": False,
        "micro_batch_size": size,
        "micro_batch_tokens": 999,
        "num_workers": workers,
    }
    config = settings(SGD, dir=folder, data=data, train={"max_epochs": 2}, log={"every_steps": 1})
    return Counting(Cramped(room), samples, samples, config=config, collate_fn=pad, callbacks=callbacks)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_process_halves_redoes_the_step_and_remembers(workers):
    roomy, cramped = trainer("roomy", 999, size=None), trainer("cramped", 20, workers=workers)
    assert relative_error(trained(cramped), trained(roomy)) < 1e-6
    assert cramped.evaluate() == pytest.approx(roomy.evaluate(), rel=1e-6)
    assert [record["micro_batches"] for record in records(cramped.run_dir)] == [2, 2] + [4] * 6
    assert "going on with 2" in (cramped.run_dir / "train.log").read_text()

    trainer("broken", 20, At(5)).fit()
    failures = []
    resumed = trainer("broken", 20, At(7, action=lambda t: failures.append(t.model.failures)))
    assert torch.equal(trained(resumed), trained(cramped)) and failures == [0]


def cramped_on_the_second():
    run = trainer("two", 10 if distributed.rank() else 999)
    return trained(run), run.evaluate()


def test_several_processes_find_the_size_beforehand():
    roomy = trainer("roomy", 999)
    expected = trained(roomy)
    for result, metrics in run_processes(cramped_on_the_second):
        assert relative_error(result, expected) < 1e-6 and metrics == pytest.approx(roomy.evaluate(), rel=1e-6)


def lose_room_in_mid_run():
    trainer("two", 999, At(1, action=lambda t: setattr(t.model, "room", 1 if distributed.rank() else 999))).fit()


def test_running_out_in_mid_run_ends_all_processes():
    job = Job(lose_room_in_mid_run)
    assert all(job.wait(timeout=60))
    assert "data.micro_batch_size set to a smaller number" in job.outcomes()[1][1]


def test_one_sample_that_does_not_fit_is_an_error():
    with pytest.raises(AccelTrainerError, match="one sample"):
        trainer("run", 3).fit()
    with pytest.raises(torch.OutOfMemoryError):
        trainer("fixed", 3, size=2).fit()
