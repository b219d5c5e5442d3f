"""Keeping a child process from taking itself for one of torchrun's ranks."""

import re
from collections.abc import Mapping

TORCHRUN_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)


def without_torchrun(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in variables.items() if not TORCHRUN_VARIABLE.fullmatch(name)}
