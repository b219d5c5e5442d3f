"""Scenes with no one right drawing."""

import zlib

SUBJECTS = (
    *("a house", "a castle", "a lighthouse", "a windmill", "a tent", "a bridge"),
    *("a cat", "a dog", "a rabbit", "a duck", "a turtle", "an owl"),
    *("a car", "a bicycle", "a train", "a rocket", "a tractor", "a hot-air balloon"),
    *("a pine tree", "a sunflower", "a cactus", "a mushroom", "a snowman", "a robot"),
)
SETTINGS = (
    *("under a bright sun", "under the moon and stars", "in the rain", "on a green hill"),
    *("beside a lake", "in front of mountains", "under a rainbow", "at sunset"),
)


def free_scenes(split: str) -> list[str]:
    """A fifth of the pairs of subject and setting are held out."""
    every = (f"{subject} {setting}" for subject in SUBJECTS for setting in SETTINGS)
    return [scene for scene in every if (zlib.crc32(scene.encode()) % 5 == 0) == (split == "eval")]
