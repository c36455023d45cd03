from hypothesis import example, given, settings
from hypothesis import strategies as st

from accel_trainer import TrainerConfig
from accel_trainer.config.schema import CheckpointConfig, EvalConfig, LogConfig
from accel_trainer.loop.control import Events, StepSignals, decide
from accel_trainer.loop.early_stopping import usual_mode

rarely = st.sampled_from([False, False, False, True])
interval = st.none() | st.integers(1, 4)
events = st.builds(Events, **dict.fromkeys(Events._fields, rarely) | {"signal": st.sampled_from([0, 0, 0, 15])})
signals = st.builds(
    StepSignals,
    **dict.fromkeys(StepSignals._fields, st.booleans())
    | {
        "step": st.integers(0, 12),
        "epoch": st.integers(0, 4),
        "limit": st.sampled_from([None, None, None, "max_steps", "max_epochs", "max_tokens"]),
        "events": events,
    },
)
configs = st.builds(
    TrainerConfig,
    log=st.builds(LogConfig, every_steps=st.integers(1, 4)),
    eval=st.builds(EvalConfig, every_steps=interval, at_start=st.booleans()),
    checkpoint=st.builds(CheckpointConfig, every_steps=interval),
)
many = settings(max_examples=200)


def final(signals, config):
    """As the loop does it: log and evaluate, then decide again. Also returns all that was asked for on the way."""
    asked = []
    while (actions := decide(signals, config)).log or actions.evaluate:
        asked += [name for name in ("log", "evaluate") if getattr(actions, name)]
        assert len(asked) <= 2, "logging and evaluating happen once each"
        signals = signals._replace(has_unlogged_steps=signals.has_unlogged_steps and not actions.log)
        if actions.evaluate:
            signals = signals._replace(can_evaluate=False, made_progress=True)
    return actions, asked, signals


@many
@given(signals, configs)
def test_a_run_never_ends_with_unsaved_progress_and_never_saves_the_same_state_twice(signals, config):
    actions, _, signals = final(signals, config)
    if actions.stop or signals.events.callback_failed:
        assert actions.save == (signals.made_progress or not signals.is_saved)
    elif actions.save:
        assert signals.made_progress


@many
@given(signals, configs)
@example(StepSignals(3, limit="max_steps", can_evaluate=True, events=Events(stop_file=True)), TrainerConfig())
def test_a_run_counts_as_finished_only_once_its_last_step_is_logged_and_evaluated(signals, config):
    actions, _, after = final(signals, config)
    if signals.limit is not None and not signals.events.callback_failed:
        assert actions.stop is not None
    if actions.stop in ("max_steps", "max_epochs", "max_tokens"):
        assert not after.can_evaluate and not after.has_unlogged_steps
    if actions.stop == "patience":
        assert not after.has_unlogged_steps


@many
@given(signals, configs)
def test_urgent_events_end_the_run_without_an_evaluation_and_other_requests_wait_for_it(signals, config):
    actions, asked, _ = final(signals, config)
    quiet = final(signals._replace(events=Events()), config)[1]
    if signals.events.are_urgent:
        assert "evaluate" not in asked
        assert actions.stop is not None or signals.events.callback_failed
    else:
        assert ("evaluate" in asked) == ("evaluate" in quiet)
    if signals.events.signal and not signals.events.callback_failed:
        assert actions.stop == "signal"


@many
@given(signals, configs)
def test_saving_and_stopping_wait_for_the_evaluation_and_a_new_best_is_saved(signals, config):
    actions = decide(signals, config)
    if actions.evaluate:
        assert not actions.save and actions.stop is None
    elif signals.is_best and signals.made_progress:
        assert actions.save


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 5))
def test_the_intervals_are_kept(log, evaluate, save):
    config = TrainerConfig(log=LogConfig(log), eval=EvalConfig(evaluate), checkpoint=CheckpointConfig(save))
    for step in range(1, 21):
        actions, asked, _ = final(StepSignals(step, can_evaluate=True), config)
        assert ("log" in asked, "evaluate" in asked, actions.save) == tuple(
            step % n == 0 for n in (log, evaluate, save)
        )
        assert actions.stop is None


def test_time_runs_out_only_after_some_progress():
    late = StepSignals(5, events=Events(out_of_time=True))
    assert decide(late, TrainerConfig()).stop == "max_time"
    assert decide(late._replace(made_progress=False), TrainerConfig()).stop is None


def test_a_metrics_name_suggests_its_direction():
    for name in ("accuracy", "val/top1_acc", "macro_f1", "rougeL", "mAP", "recall@10"):
        assert usual_mode(name) == "max", name
    for name in ("loss", "eval_perplexity", "wer", "accuracy_set/rmse", "valLoss", "error_at_95_recall"):
        assert usual_mode(name) == "min", name
    for name in ("score", "dice_loss", "neg_loss", "accuracy_gap", "embedding", "error_accuracy", "fpr_at_95_recall"):
        assert usual_mode(name) is None, name
