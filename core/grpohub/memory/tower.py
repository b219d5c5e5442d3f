"""The memory that pictures take: the tower's pass over one, and the features of all."""

import math
from dataclasses import dataclass
from typing import Any

from grpohub.config.schema import Settings
from grpohub.memory.hardware import FLOAT32
from grpohub.memory.lengths import ImageLengths
from grpohub.model.vision.encoder import RECENT_BYTES

LIVE_HIDDEN_STATES = 4
LIVE_MLP_STATES = 2
"""The tensors of each size that a layer holds at once, in a pass without gradients."""


@dataclass(frozen=True)
class Tower:
    """A vision tower's sizes."""

    values_per_patch: int
    hidden_size: int
    intermediate_size: int
    features_per_token: int
    """What it gives the language model for one token, with Qwen3-VL's DeepStack layers."""

    def workspace(self, images: ImageLengths, compute_bytes: int) -> float:
        """One pass over the largest picture. Pictures are encoded one at a time."""
        values = math.prod(images.pixel_shape)
        patches = values / self.values_per_patch
        width = LIVE_HIDDEN_STATES * self.hidden_size + LIVE_MLP_STATES * self.intermediate_size
        return values * FLOAT32 + patches * width * compute_bytes

    def features(
        self, images: ImageLengths, settings: Settings, turns: int, compute_bytes: int
    ) -> float:
        """Those of the episodes that are held at once, or else a full cache of recent pictures."""
        batch = settings.batch
        of_group = images.prompt + batch.group_size * (turns - 1) * images.observation
        tokens = (1 + settings.sampling.lag) * batch.prompts * of_group
        return max(RECENT_BYTES, tokens * self.features_per_token * compute_bytes)


def read_tower(config: Any) -> Tower | None:
    vision = getattr(config, "vision_config", None)
    patch = getattr(vision, "patch_size", None)
    hidden_size = getattr(vision, "hidden_size", None)
    if not (isinstance(patch, int) and hidden_size):
        return None
    layers = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
    return Tower(
        values_per_patch=3 * patch**2 * getattr(vision, "temporal_patch_size", 1),
        hidden_size=hidden_size,
        intermediate_size=getattr(vision, "intermediate_size", 4 * hidden_size),
        features_per_token=layers * config.get_text_config().hidden_size,
    )
