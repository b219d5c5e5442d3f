"""A workload trained by TRL's GRPOTrainer."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import workloads
from workloads import Workload


def train(
    workload: Workload,
    model: str,
    steps: int,
    out: Path,
    step_done: Callable[[int, float], None],
    micro_batch: int,
    device: str = "cpu",
    checkpointing: bool = False,
) -> None:
    """`step_done` gets each step's sampled tokens and its seconds."""
    on_cpu = device == "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = (workloads.prompt(workload, n, tokenizer) for n in range(steps * workload.prompts))
    rows: list[dict[str, Any]] = [{"prompt": [{"role": "user", "content": t}]} for t in texts]
    processor = None
    tower = None
    if workload.image_side:
        rows = [row | {"image": workloads.image(workload, n)} for n, row in enumerate(rows)]
        # As in grpohub, a picture is one tile, and the tower gets no adapter.
        size = {"longest_edge": workload.image_side}
        processor = transformers.AutoProcessor.from_pretrained(
            model, size=size, padding_side="left"
        )
        tower = r".*\.(vision_model|connector)\..*"
    sampled: list[int] = []

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        sampled.append(sum(columns.get("sampled") or map(len, completion_ids)))
        return [workloads.random_reward() for _ in completion_ids]

    class Report(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if not on_cpu:
                torch.cuda.synchronize()
            step_done(sampled[-1], time.perf_counter() - self.began)

    config = trl.GRPOConfig(
        output_dir=str(out),
        max_steps=steps,
        num_generations=workload.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.group_size // micro_batch,
        max_completion_length=workload.new_tokens,
        learning_rate=workloads.LEARNING_RATE,
        model_init_kwargs={"dtype": torch.float32 if on_cpu else torch.bfloat16},
        use_cpu=on_cpu,
        # Both are on by default, and both slow a CPU down.
        bf16=not on_cpu,
        gradient_checkpointing=checkpointing,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = workloads.LORA_RANK
    trl.GRPOTrainer(
        model,
        reward,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=processor,
        peft_config=peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            exclude_modules=tower,
            task_type="CAUSAL_LM",
        ),
        rollout_func=functools.partial(_converse, workload) if workload.turns > 1 else None,
        callbacks=[Report()],
    ).train()


@torch.no_grad()
def _converse(workload: Workload, prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """The same conversation as grpohub's, with one batched `generate` for each turn."""
    tokenizer = trainer.processing_class
    eos = trainer.processing_class.eos_token_id
    starts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    tails: list[list[int]] = [[] for _ in starts]
    masks: list[list[int]] = [[] for _ in starts]
    for turn in range(1, workload.turns + 1):
        rows = [start + tail for start, tail in zip(starts, tails, strict=True)]
        replies = _generate(trainer, rows)
        for tail, mask, reply in zip(tails, masks, replies, strict=True):
            text = reply[: reply.index(eos)] if eos in reply else reply
            added = []
            reply = reply[: len(text) + 1]
            if turn < workload.turns:
                said = workloads.observation(workload, tokenizer.decode(text))
                markup = f"\n<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n"
                missing_eos = [] if eos in reply else [eos]
                added = missing_eos + tokenizer.encode(markup)
            tail += reply + added
            mask += [1] * len(reply) + [0] * len(added)
    return {
        "prompt_ids": starts,
        "completion_ids": tails,
        "logprobs": None,
        "env_mask": masks,
        "sampled": [sum(mask) for mask in masks],
    }


def _generate(trainer: Any, rows: list[list[int]]) -> list[list[int]]:
    """All rows in one batch, or in halves if the device has no room for that."""
    model = trainer.model
    batch = trainer.processing_class.pad(
        {"input_ids": rows}, padding_side="left", return_tensors="pt"
    ).to(model.device)
    was_training = model.training
    try:
        # In training mode, gradient checkpointing would turn the KV cache off.
        output = model.eval().generate(**batch, generation_config=trainer.generation_config)
        return output[:, batch["input_ids"].shape[1] :].tolist()
    except torch.OutOfMemoryError:
        if len(rows) == 1:
            raise
    finally:
        model.train(was_training)
    middle = len(rows) // 2
    return _generate(trainer, rows[:middle]) + _generate(trainer, rows[middle:])
