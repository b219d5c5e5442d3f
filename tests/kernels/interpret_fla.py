"""Prints the error of flash-linear-attention's kernels on a tree, under Triton's interpreter."""

import sys

import fla.ops.gated_delta_rule  # noqa: F401
from test_recurrence import delta_rule_error
from triton.runtime.autotuner import Autotuner

from grpohub.model.recurrent.delta_rule import fused_delta_rule
from grpohub.model.recurrent.interface import DeltaRuleSpec


class LoopIndex(int):
    """These kernels cast a loop's index, which only the compiler makes a tensor."""

    def to(self, dtype):
        return int(self)


def run_untuned(tuner, *arguments, **named):
    return tuner.fn.run(*arguments, **named, **tuner.configs[0].all_kwargs())


if __name__ == "__main__":
    for tuner_class in (Autotuner, *Autotuner.__subclasses__()):
        tuner_class.run = run_untuned
    for name, module in sys.modules.items():
        if name.startswith("fla.ops"):
            module.range = lambda *bounds: map(LoopIndex, range(*bounds))
    rows = [*([0] * 100 + [n] * (40 * n) for n in range(1, 4)), [5] * 3]
    print(delta_rule_error(rows, DeltaRuleSpec(1, 2, 32, 32), fused_delta_rule))
