"""Comparing a model whose matrices are deferred with one that transformers loads whole."""

import torch

from grpohub.model import deferred
from grpohub.model.device import choose_placement
from grpohub.model.trainable import TrainableModel


def assert_defers_exactly(source, lora=None, precision="float32"):
    """Returns the share of the model's numbers that were not read at load."""
    placement = choose_placement("cpu", precision)
    whole, lazy = (
        TrainableModel(source, placement, lora, needs_template=False, placed=False, defers=defers)
        for defers in (False, True)
    )
    expected = dict(whole.model.named_parameters())
    parameters = dict(lazy.model.named_parameters())
    assert list(parameters) == list(expected)
    assert list(lazy.trainable) == list(whole.trainable)
    assert lazy.model.config.to_dict() == whole.model.config.to_dict()
    unread = 0
    for name, parameter in parameters.items():
        found = parameter
        if reader := deferred.reader_of(parameter):
            unread += parameter.numel()
            # The parts are uneven, and one is empty, as a rank's may be.
            found = torch.cat([reader(rows) for rows in (slice(1), slice(1, 1), slice(1, None))])
        assert found.dtype == expected[name].dtype and torch.equal(found, expected[name]), name
    buffers = dict(lazy.model.named_buffers())
    torch.testing.assert_close(buffers, dict(whole.model.named_buffers()), rtol=0, atol=0)
    return unread / sum(parameter.numel() for parameter in parameters.values())
