from hypothesis import given
from hypothesis import strategies as st

from grpohub.types.images import Image
from grpohub.types.model_input import ImageSpan, ModelInput
from vision import picture

ids = st.lists(st.sampled_from([0, 1, 255, 256, 151_935]), max_size=5)


@given(ids, ids)
def test_keys_sort_and_share_prefixes_as_the_ids_do(one, other):
    first = ModelInput(one)
    second = ModelInput(other)
    assert (first.key < second.key) == (one < other)
    is_prefix = one[: len(other)] == other
    assert first.key.startswith(second.key) == is_prefix
    assert first.starts_with(second) == is_prefix


def test_the_same_ids_with_another_picture_are_no_prefix():
    one, other = (ModelInput([5, 5, 1], (ImageSpan(Image.of(picture(n)), 0, 2),)) for n in (0, 1))

    assert one.extended([2]).starts_with(one)
    assert not other.extended([2]).starts_with(one)
