from hypothesis import given
from hypothesis import strategies as st

from grpohub.backends.local.learning.batches import (
    OVERSIZE_ALLOWANCE,
    plain_batches,
    tree_batches,
    units_of,
)
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample


def sample(branches):
    return Sample([Branch(ModelInput(ids), [len(ids) - 1], [0.0]) for ids in branches], 1.0)


def ids_of(sequence):
    """In these samples, only the last token is trained."""
    return sequence.inputs.ids + sequence.targets.tolist()


def distinct(sequences):
    return len({tuple(ids[:n]) for ids in map(ids_of, sequences) for n in range(1, len(ids))})


def assert_holds_every_branch_once(batches, groups):
    episodes = [episode for group in groups for episode in group]
    expected = [
        (number, offset, branch.ids)
        for number, episode in enumerate(episodes)
        for offset, branch in enumerate(episode.branches)
    ]
    found = [(s.episode, s.offset, ids_of(s)) for batch in batches for s in batch]
    assert sorted(found) == expected


branches = st.lists(st.integers(0, 2), min_size=2, max_size=12)
samples = st.lists(branches, min_size=1, max_size=4).map(sample)
groups = st.lists(st.lists(samples, max_size=6), max_size=4)


@given(groups, st.integers(1, 60))
def test_trees_hold_every_branch_once_and_keep_to_the_budget(groups, budget):
    batches = list(tree_batches(units_of(groups, budget, tree=True), budget))
    assert_holds_every_branch_once(batches, groups)
    for batch in batches:
        longest = max(len(sequence.inputs) for sequence in batch)
        assert distinct(batch) <= (budget if longest <= budget else OVERSIZE_ALLOWANCE * longest)


@given(groups, st.integers(1, 60))
def test_plain_batches_count_their_padding(groups, budget):
    batches = list(plain_batches(units_of(groups, budget, tree=False), budget))
    assert_holds_every_branch_once(batches, groups)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(len(ids_of(s)) for s in batch) <= budget


def test_a_prompt_over_the_budget_is_still_shared_by_its_group():
    group = [sample([[7] * 100 + [n, n, n]]) for n in range(8)]
    (batch,) = tree_batches(units_of([group], 50, tree=True), budget=50)
    assert len(batch) == 8
