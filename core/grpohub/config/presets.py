"""Named sets of the algorithm's settings, each after a paper."""

from typing import Any

from grpohub.config.dicts import SettingsDict, nest
from grpohub.errors import UsageError, did_you_mean


def _preset(
    advantage: str, loss: str, average: str, more: dict[str, Any] | None = None
) -> SettingsDict:
    algorithm = {"advantage": advantage, "loss": loss, "average": average}
    return nest({"algorithm": algorithm, **(more or {})})


PRESETS = {
    # DeepSeekMath, arXiv 2402.03300
    "grpo": _preset("grpo", "ppo", "sequence", {"kl.weight": 0.04}),
    # Understanding R1-Zero-Like Training, arXiv 2503.20783
    "dr-grpo": _preset("dr-grpo", "ppo", "constant"),
    # DAPO, arXiv 2503.14476
    "dapo": _preset("grpo", "ppo", "token", {"losses.ppo.high": 0.28, "batch.refill": True}),
    # Group Sequence Policy Optimization, arXiv 2507.18071
    # Its clip is so narrow that, without a correction, it would act on the sampler's rounding.
    "gspo": _preset("grpo", "gspo", "sequence", {"algorithm.correction": "tis"}),
    # MiniMax-M1, arXiv 2506.13585
    "cispo": _preset("grpo", "cispo", "token"),
    # The Surprising Effectiveness of Negative Reinforcement, arXiv 2506.01347
    "nsr": _preset("nsr", "ppo", "token"),
    # TailRL, arXiv 2609.02987
    "tailrl": _preset("tailrl", "ppo", "token"),
}


def preset(name: str | None) -> SettingsDict:
    if name is not None and name not in PRESETS:
        hint = did_you_mean(name, PRESETS)
        raise UsageError(f"unknown preset {name!r}{hint} Presets: {', '.join(PRESETS)}.")
    return PRESETS.get(name or "", {})
