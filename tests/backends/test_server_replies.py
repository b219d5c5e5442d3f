import pytest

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
    completion = request.completion(list(sampled), [-1.0] * len(sampled), version=3)
    assert completion == Completion(list(kept), [-1.0] * len(kept), cut_off, version=3)
