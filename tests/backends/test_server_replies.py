import pytest

from grpohub.backends.vllm.completions import Choice, PartialReply
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion, Request
from grpohub.types.stop_strings import StopStrings

END = 0
STOP = StopStrings(("ab",), lambda ids: bytes(ids).decode(), last_ids=frozenset(b"b"))


@pytest.mark.parametrize(
    ("sampled", "kept", "cut_off"),
    [(b"xaby", b"xab", False), (b"xb\0", b"xb\0", False), (b"xbya", b"xbya", True)],
)
def test_a_servers_reply_ends_at_its_first_stop_string(sampled, kept, cut_off):
    request = Request(ModelInput([1]), 4, 1.0, 0, frozenset([END]), stop_strings=STOP)
    completion = request.completion(list(sampled), [-1.0] * len(sampled), [3] * len(sampled))
    assert completion == Completion(list(kept), [-1.0] * len(kept), cut_off, [3] * len(kept))


def test_an_aborted_reply_goes_on_with_new_random_numbers_to_a_stop_string_across_its_parts():
    reply = PartialReply(Request(ModelInput([1]), 9, 1.0, 7, frozenset([END]), stop_strings=STOP))
    seeds = {reply.rest().seed}
    for version, part in enumerate([b"x", b"ya"]):
        reply.add(Choice(list(part), [-1.0] * len(part), "abort", []), [version] * len(part))
        seeds.add(reply.rest().seed)
    assert (reply.rest().prompt.ids, reply.rest().max_tokens) == ([1, *b"xya"], 6)
    assert len(seeds) == 3 and 7 in seeds
    reply.add(Choice(list(b"bzz"), [-2.0] * 3, "abort", []), [2] * 3)
    assert reply.completion() == Completion(list(b"xyab"), [-1, -1, -1, -2], False, [0, 1, 1, 2])
