"""One batch through TRL's GRPOTrainer and through grpohub's trainer."""

import pytest
import torch
import transformers

import grpohub as gh
import tiny
from grpohub.types.model_input import ModelInput
from grpohub.types.tokens import Branch, Sample

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

REWARDS = [0.0, 1.0, 0.25, 0.5, 1.0, 1.0, 0.0, 0.9]
LIMIT = 12

# TRL's settings, and the same as an advantage, a loss with its options, and the trainer's terms.
VARIANTS = {
    "default": ({}, "grpo", "ppo", {}, {}),
    "dapo": ({"epsilon_high": 0.28}, "grpo", "ppo", {"high": 0.28}, {}),
    "grpo": (
        {"loss_type": "grpo", "use_bias_correction_kl": False},
        *("grpo", "ppo", {}, {"average": "sequence", "kl_weight": 0.3}),
    ),
    "dr-grpo": (
        {"loss_type": "dr_grpo", "scale_rewards": "none", "max_completion_length": LIMIT},
        *("dr-grpo", "ppo", {}, {"average": "constant"}),
    ),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
        *("grpo", "gspo", {"low": 0.05, "high": 0.05}, {"average": "sequence"}),
    ),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 1.2}, "grpo", "cispo", {"cap": 1.2}, {}),
    "entropy": ({"entropy_coef": 0.2}, "grpo", "ppo", {}, {"entropy_bonus": 0.2}),
}
CASES = [(name, "default") for name in tiny.MODELS] + [("llama", v) for v in list(VARIANTS)[1:]]


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(("name", "variant"), CASES)
def test_advantages_loss_and_gradient_equal_trls(name, variant, device, folder_of, tmp_path):
    trl_settings, advantage, loss, options, terms = VARIANTS[variant]
    policy = tiny.load_policy(name, folder_of, rank=0, device=device)
    if name == "no-cache":
        policy.network.model.__class__ = tiny.RecurrentWithGenerate
        policy.network.model.generation_config = transformers.GenerationConfig()
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(3, 200, (2, 7), generator=generator).repeat_interleave(4, 0).tolist()
    replies = [torch.randint(3, 200, (n,), generator=generator).tolist() for n in range(2, 10)]
    config = trl.GRPOConfig(
        output_dir=str(tmp_path),
        per_device_train_batch_size=8,
        num_generations=4,
        temperature=0.7,
        router_aux_loss_coef=0.0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=device == "cpu",
        report_to="none",
        **trl_settings,
    )
    trainer = trl.GRPOTrainer(
        policy.network.model,
        lambda **columns: REWARDS,
        config,
        datasets.Dataset.from_dict({"prompt": ["a", "b"]}),
        processing_class=policy.tokenizer,
        rollout_func=lambda *_: {
            "prompt_ids": prompts,
            "completion_ids": replies,
            "logprobs": None,
        },
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([{"prompt": p} for p in "aaaabbbb"])
    # Sampler log-probs some way off the trainer's, so that the clip acts on both sides.
    old = torch.zeros(batch["completion_ids"].shape, device=device)
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        exact = tiny.plain_logprobs(policy, prompt + reply, 0.7).detach()[len(prompt) - 1 :]
        noise = 0.3 * torch.randn(len(reply), generator=generator).to(device)
        old[row, : len(reply)] = exact[range(len(reply)), reply] + noise
    reference = old + 0.3 * torch.randn(old.shape, generator=generator).to(device)
    trainer.beta = terms.get("kl_weight", 0.0)
    inputs = {**batch, "old_per_token_logps": old, "ref_per_token_logps": reference}
    expected_loss = trainer._compute_loss(trainer.model, inputs)
    expected_loss.backward()
    expected = tiny.take_gradient(policy)

    policy = tiny.load_policy(name, folder_of, rank=0, device=device)
    advantages = [a for n in (0, 4) for a in gh.get_advantage(advantage)(REWARDS[n : n + 4])]
    samples = [
        Sample(
            [
                Branch(
                    ModelInput(prompts[n] + reply),
                    list(range(7, 7 + len(reply))),
                    old[n, : len(reply)].tolist(),
                )
            ],
            advantages[n],
            max_sampled_tokens=LIMIT,
            ref_logprobs=reference[n, : len(reply)].tolist(),
        )
        for n, reply in enumerate(replies)
    ]
    accumulator = tiny.accumulator(policy.network, gh.get_loss(loss, **options), 0.7, 30, **terms)
    metrics = accumulator.backward([samples[:4], samples[4:]])
    assert advantages == pytest.approx(batch["advantages"].tolist(), abs=1e-6)
    assert 0 < metrics["loss/capped" if loss == "cispo" else "loss/clipped"] < 1
    assert metrics["loss"] == pytest.approx(expected_loss.item(), abs=1e-5)
    assert tiny.relative_error(tiny.take_gradient(policy), expected) < 1e-5
