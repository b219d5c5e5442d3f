"""Counting work, which unlike time is the same on every machine."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import grpohub

SOURCE = str(Path(grpohub.__file__).parent)


@contextlib.contextmanager
def python_lines():
    """Counts the lines of grpohub that run, with one for each iteration of a loop."""
    counted = SimpleNamespace(count=0)

    def on_line(frame, event, argument):
        counted.count += event == "line"
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(SOURCE) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield counted
    finally:
        sys.settrace(previous)


def forward_passes(policy):
    """A list that gets (rows, tokens in a row) of each later pass, by the model or a later copy."""
    shapes = []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape))
    return shapes
