"""What to write in place of the arguments of TRL's `GRPOConfig` and `GRPOTrainer`."""

SETTINGS = {
    "num_generations": "batch.group_size",
    "per_device_train_batch_size": "batch.prompts",
    "gradient_accumulation_steps": "batch.prompts",
    "generation_batch_size": "batch.prompts",
    "steps_per_generation": "algorithm.minibatches",
    "num_iterations": "algorithm.epochs",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_completion_length": "sampling.max_tokens",
    "temperature": "sampling.temperature",
    "chat_template_kwargs": "chat.template_kwargs",
    "max_tool_calling_iterations": "rollout.max_turns",
    "beta": "kl.weight",
    "sync_ref_model": "kl.refresh",
    "ref_model_sync_steps": "kl.refresh",
    "epsilon": "losses.ppo.low",
    "epsilon_high": "losses.ppo.high",
    "loss_type": "algorithm.average",
    "importance_sampling_level": "algorithm.loss",
    "scale_rewards": "algorithm.advantage",
    "mask_truncated_completions": "batch.mask_overlong",
    "entropy_coef": "algorithm.entropy_bonus",
    "reward_weights": "rewards.LABEL.weight",
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "warmup_steps": "optimizer.warmup",
    "optim": "optimizer.name",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "max_grad_norm": "optimizer.clip",
    "bf16": "precision",
    "use_cpu": "device",
    "gradient_checkpointing": "learner.activation_checkpointing",
    "activation_checkpointing": "learner.activation_checkpointing",
    "use_vllm": "sampling.backend",
    "vllm_mode": "sampling.url",
    "vllm_server_base_url": "sampling.url",
    "vllm_server_host": "sampling.url",
    "vllm_server_port": "sampling.url",
    "vllm_server_timeout": "vllm.timeout",
    "vllm_gpu_memory_utilization": "vllm.args",
    "vllm_tensor_parallel_size": "vllm.args",
    "vllm_max_model_length": "rollout.max_context",
    "vllm_importance_sampling_correction": "algorithm.correction",
    "eval_strategy": "eval.every",
    "eval_steps": "eval.every",
    "num_generations_eval": "eval.draws",
    "save_strategy": "checkpoint.every",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "report_to": "trackers",
    # These belong to GRPOTrainer and LoraConfig.
    "peft_config": "lora.rank",
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "quantization_config": "quantization",
}
"""The setting that takes each name's place."""

_BATCH = "It counts a step's prompts, not completions; learner.token_budget sizes micro-batches."
_NOTES = {
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "generation_batch_size": _BATCH,
    "epsilon": "Unlike in TRL, losses.ppo.high does not follow it.",
    "loss_type": "For TRL's dapo it is token, for grpo sequence, and for dr_grpo constant.",
    "importance_sampling_level": "For TRL's sequence it is gspo.",
    "scale_rewards": "For TRL's group it is grpo, and for none dr-grpo.",
    "use_vllm": "Set it to vllm.",
}

_WHOLE_DISTRIBUTION = "Rollouts are sampled from the whole distribution, at sampling.temperature."
_NO_DROPOUT = "Dropout is always off."
WITHOUT_SETTING = {
    "output_dir": "Give the run's folder as --out DIR, or out=DIR in Python.",
    "resume_from_checkpoint": "Give --resume, or resume=True in Python, with the run's folder.",
    "push_to_hub": "Upload the folder that `grpohub export` writes.",
    "top_p": _WHOLE_DISTRIBUTION,
    "top_k": _WHOLE_DISTRIBUTION,
    "min_p": _WHOLE_DISTRIBUTION,
    "repetition_penalty": _WHOLE_DISTRIBUTION,
    "logging_steps": "Every step is logged.",
    "log_completions": "Every episode is saved, and `grpohub report` shows them.",
    "remove_unused_columns": "Rewards always get a dataset's other columns.",
    "shuffle_dataset": "Tasks are always shuffled.",
    "disable_dropout": _NO_DROPOUT,
    "fp16": "The setting precision is bfloat16 or float32.",
    "model_init_kwargs": "Load the model yourself, and pass model=(model, tokenizer) in Python.",
    # These belong to GRPOTrainer, LoraConfig and older versions of TRL.
    "args": "Give each value as a setting, as in settings={'optimizer.lr': 1e-5}.",
    "reward_funcs": "Give rewards=[f, g] in Python, or --reward NAME.",
    "train_dataset": "Give the rows as gh.train's first argument, or a file as env.path.",
    "eval_dataset": (
        "Give the rows as {'train': rows, 'test': other_rows}, and set env.eval_split to test."
    ),
    "processing_class": "Give model=(model, tokenizer) in Python.",
    "tools": "Tools are the methods of a gh.ToolEnv.",
    "environment_factory": "Give a subclass of gh.Env as the environment.",
    "rollout_func": "A gh.AgentEnv runs your own rollout code.",
    "lora_dropout": _NO_DROPOUT,
    "max_prompt_length": "Prompts are never cut; rollout.max_context limits a whole episode.",
    "warmup_ratio": "Give a number of optimizer steps as optimizer.warmup.",
}
"""What to do about each name that no one setting replaces."""


def trl_hint(name: str) -> str | None:
    """The end of a sentence about an unknown name, if that is one of TRL's."""
    if name in SETTINGS:
        note = f" {_NOTES[name]}" if name in _NOTES else ""
        return f", which is TRL's name; did you mean {SETTINGS[name]!r}?{note}"
    if name in WITHOUT_SETTING:
        return f", which is TRL's name. {WITHOUT_SETTING[name]}"
    return None
