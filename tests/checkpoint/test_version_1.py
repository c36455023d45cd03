import shutil

import torch
from safetensors.torch import load_file

from tests.fixtures.make_version_1 import FIXTURE, LAST_STEP, STOPPED_AT, Diary, build_trainer


def test_a_version_1_run_resumes_and_ends_where_it_would_have(caplog):
    shutil.copytree(FIXTURE / "run", "old")
    diary = Diary()
    trainer = build_trainer({"run": {"resume": "old"}}, diary)
    state = trainer.fit()
    assert f"Resumed at step {STOPPED_AT}" in (trainer.run_dir / "train.log").read_text() + caplog.text
    assert "has no state for" not in (trainer.run_dir / "train.log").read_text() + caplog.text
    assert (state.step, state.samples_seen, state.stop_reason) == (LAST_STEP, 44, "max_steps")
    assert diary.steps == tuple(range(1, LAST_STEP + 1))
    # Close, not equal: another processor or release of torch may round differently.
    torch.testing.assert_close(dict(trainer.unwrapped_model.state_dict()), load_file(FIXTURE / "final.safetensors"))
