from hypothesis import given
from hypothesis import strategies as st

from grpohub.api.tokens import Branch, Sample
from grpohub.learning.batches import OVERSIZE_ALLOWANCE, plain_batches, tree_batches


def sample(ids):
    return Sample([Branch(ids, [len(ids) - 1], [0.0])], 1.0)


def distinct(samples):
    return len(
        {tuple(ids[:n]) for s in samples for ids in s.inputs for n in range(1, len(ids) + 1)}
    )


samples = st.lists(st.integers(0, 2), min_size=2, max_size=12).map(sample)


@given(st.lists(st.lists(samples, max_size=6), max_size=4), st.integers(1, 60))
def test_trees_hold_every_episode_once_and_keep_to_the_budget(groups, budget):
    batches = list(tree_batches(groups, budget))
    assert sorted(id(s) for b in batches for s in b) == sorted(id(s) for g in groups for s in g)
    for batch in batches:
        largest = max(distinct([s]) for s in batch)
        assert distinct(batch) <= (
            budget if largest <= budget else OVERSIZE_ALLOWANCE * largest
        ) or (len(batch) == 1)


@given(st.lists(samples, max_size=12), st.integers(1, 60))
def test_plain_batches_count_their_padding(episodes, budget):
    batches = list(plain_batches(episodes, budget))
    assert sum(map(len, batches)) == len(episodes)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(len(s.branches[0].ids) for s in batch) <= budget


def test_a_prompt_over_the_budget_is_still_shared_by_its_group():
    group = [sample([7] * 100 + [n, n, n]) for n in range(8)]
    assert list(tree_batches([group], budget=50)) == [group]
