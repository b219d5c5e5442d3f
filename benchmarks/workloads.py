"""The workloads, and the prompts, observations and rewards that both trainers get."""

import random
from dataclasses import dataclass
from typing import Any

import PIL.Image

LORA_RANK = 16
LEARNING_RATE = 1e-5
FILLER = "river stone cloud paper green horse window music garden table silver winter".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    new_tokens: int
    turns: int = 1
    observation_tokens: int = 0
    group_size: int = 8
    shape: str | None = None
    """On a CPU, a model of this shape with random weights runs in place of the pretrained one."""
    trl_micro_batches: tuple[int, ...] = (4, 8)
    """The sizes at which TRL runs on a CPU."""
    image_side: int = 0
    """If set, each prompt starts with a square picture of its own."""
    model: str | None = None
    """A pretrained model that runs in place of the one that was asked for."""

    @property
    def episodes(self) -> int:
        return self.prompts * self.group_size

    @property
    def episode_tokens(self) -> int:
        """Without the template's tokens between turns."""
        observations = (self.turns - 1) * self.observation_tokens
        return self.prompt_tokens + self.turns * self.new_tokens + observations

    def at_toy_size(self) -> "Workload":
        return Workload(
            prompts=2,
            group_size=2,
            prompt_tokens=16 + self.prompt_tokens // 100,
            new_tokens=2 + self.new_tokens // 100,
            turns=self.turns,
            observation_tokens=self.observation_tokens // 100,
        )


WORKLOADS = {
    "short": Workload(prompts=4, prompt_tokens=46, new_tokens=32),
    "long": Workload(prompts=2, prompt_tokens=290, new_tokens=32),
    "multi-turn": Workload(
        prompts=2, prompt_tokens=150, new_tokens=8, turns=4, observation_tokens=20
    ),
    "hybrid": Workload(
        prompts=1, prompt_tokens=1000, new_tokens=32, shape="hybrid-150M", trl_micro_batches=(1, 2)
    ),
    "pictures": Workload(
        prompts=2,
        prompt_tokens=40,
        new_tokens=32,
        image_side=512,
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
    ),
}

GPU_WORKLOADS = {
    "speedrun": Workload(prompts=8, group_size=16, prompt_tokens=64, new_tokens=128),
    "reasoning": Workload(prompts=16, prompt_tokens=200, new_tokens=512),
    "documents": Workload(prompts=8, prompt_tokens=3000, new_tokens=128),
    "agent": Workload(
        prompts=8, prompt_tokens=1000, new_tokens=64, turns=6, observation_tokens=600
    ),
}

LARGE_WORKLOAD = Workload(prompts=64, prompt_tokens=1000, new_tokens=1024)
"""512 long episodes. For an 8B model, their KV cache does not fit an 80 GB GPU at once."""


def words(count: int, seed: str) -> str:
    """Random words of one token each, so that different prompts share only the system message."""
    return " ".join(random.Random(seed).choices(FILLER, k=count))


def prompt(workload: Workload, number: int, tokenizer: Any) -> str:
    """A user message that makes `prompt_tokens` tokens with the chat template around it."""

    def text(count: int) -> str:
        return f"{words(count, f'prompt {number}')}. Tell a story with these."

    messages = [{"role": "user", "content": text(1)}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return text(max(1, 1 + workload.prompt_tokens - len(ids)))


def image(workload: Workload, number: int) -> PIL.Image.Image:
    """Coloured blocks. No two prompts have the same, so no step gains from an earlier one."""
    blocks = PIL.Image.frombytes("RGB", (4, 4), random.Random(number).randbytes(4 * 4 * 3))
    return blocks.resize((workload.image_side, workload.image_side), PIL.Image.Resampling.NEAREST)


def observation(workload: Workload, reply: str) -> str:
    """Depends on the reply, as an environment's would."""
    return words(workload.observation_tokens, reply)


_rng = random.Random(0)


def random_reward() -> float:
    """Rewards that always differ, so that no group is dropped."""
    return _rng.random()
