import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer.data.plan import assign_to_ranks, plan_by_count, plan_by_tokens, split_microbatches

lengths_lists = st.lists(st.integers(0, 300), min_size=1, max_size=200)
seeds = st.none() | st.integers(0, 2**63 - 1)


def batches_of(plan):
    return [plan[i] for i in range(len(plan))]


def protein_lengths(count):
    return np.random.RandomState(0).lognormal(5.55, 0.65, count).astype(int).clip(12, 1024)


@given(st.integers(1, 200), st.integers(1, 50), seeds)
def test_counted_batches_hold_each_sample_once_and_only_the_last_is_short(samples, size, seed):
    batches = batches_of(plan_by_count(samples, size, seed))
    assert sorted(index for batch in batches for index in batch) == list(range(samples))
    assert all(len(batch) == size for batch in batches[:-1])


@given(lengths_lists, st.integers(1, 1000), seeds)
def test_token_batches_hold_each_sample_once_within_the_budget(lengths, budget, seed):
    lengths = np.array(lengths)
    batches = batches_of(plan_by_tokens(lengths, budget, seed))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= budget for batch in batches)
    assert batches == batches_of(plan_by_tokens(lengths, budget, seed))


def test_token_batches_waste_little_and_still_mix():
    lengths = protein_lengths(4400)
    first, second = (batches_of(plan_by_tokens(lengths, 8192, seed)) for seed in (1, 2))
    assert 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in first) <= 0.02
    home = {index: number for number, batch in enumerate(second) for index in batch}
    assert np.mean([np.bincount([home[i] for i in batch]).max() / len(batch) for batch in first]) <= 0.6


@given(lengths_lists, st.integers(1, 9), st.booleans())
def test_assignment_gives_each_sample_to_one_process_and_leaves_none_idle(lengths, processes, known):
    shares = assign_to_ranks(len(lengths), lengths if known else None, processes)
    assert sorted(place for share in shares for place in share) == list(range(len(lengths)))
    assert sum(map(bool, shares)) == min(processes, len(lengths))


@given(st.sampled_from([8, 64]), st.integers(32, 40), st.integers(0, 7))
def test_the_busiest_process_is_within_five_percent(processes, each, extra):
    lengths = protein_lengths(processes * each + extra).tolist()
    loads = [sum(lengths[place] for place in share) for share in assign_to_ranks(len(lengths), lengths, processes)]
    assert max(loads) <= 1.05 * np.mean(loads)


@given(lengths_lists, st.integers(1, 5), st.none() | st.integers(1, 9), st.none() | st.integers(1, 600))
def test_micro_batches_keep_their_limits_and_are_equally_many(lengths, processes, rows, tokens):
    shares = [[lengths[place] for place in share] for share in assign_to_ranks(len(lengths), lengths, processes)]
    cuts = [split_microbatches(shares, rank, rows, tokens) for rank in range(processes)]
    assert len({len(pieces) for pieces in cuts}) == 1
    for share, pieces in zip(shares, cuts, strict=True):
        assert [i for piece in pieces for i in piece] == list(range(len(share)))
        for piece in filter(None, pieces):
            assert rows is None or len(piece) <= rows
            assert tokens is None or len(piece) == 1 or len(piece) * max(share[i] for i in piece) <= tokens
