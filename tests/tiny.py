"""Tiny random models and a tokenizer, built without a download."""

import contextlib
import functools

import tokenizers
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from grpohub.algorithm.objective import Objective
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.model.device import choose_placement
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_source import Source

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START, END = range(3)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Wide enough that attention and soft-capping visibly change the logits.
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
_HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "moe": ("qwen3_moe", _EXPERTS),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 8,
            "query_pre_attn_scalar": 8,
            "sliding_window": 5,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "granite": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.2}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.6": ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 16, **_EXPERTS, **_HYBRID}),
    "gpt-oss": (
        "gpt_oss",
        {
            "head_dim": 8,
            "sliding_window": 5,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 16,
            "max_position_embeddings": 131_072,
        },
    ),
    "qwen3-next": ("qwen3_next", {"shared_expert_intermediate_size": 16, **_EXPERTS, **_HYBRID}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
}
WITH_TREE = ["llama", "qwen3", "moe", "gemma2", "granite", "qwen3.5", "qwen3.6", "gpt-oss"]
MODELS = [*WITH_TREE, "no-cache"]


def tokenizer(template=CHATML, markup=()):
    """Byte-level BPE with merges, so that one text has several possible token sequences."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        ["user", "assistant", "hello", "What follows", "And then", "system"], trainer
    )
    core.add_tokens(list(markup))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


@functools.cache
def vocabulary():
    return len(tokenizer())


class RecurrentConfig(transformers.PreTrainedConfig):
    model_type = "tiny-recurrent"


class Recurrent(transformers.PreTrainedModel):
    """A plugin model with no cache, no attention and no optional arguments."""

    config_class = RecurrentConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(vocabulary(), 32)
        self.mix = torch.nn.Linear(32, 32)
        self.out = torch.nn.Linear(32, vocabulary())

    def forward(self, input_ids):
        return CausalLMOutput(logits=self.out(self.states(input_ids)))

    def states(self, input_ids):
        state = 0
        states = []
        for token in self.embed(input_ids).unbind(1):
            states.append(state := torch.tanh(self.mix(token + state)))
        return 3 * torch.stack(states, 1)


class RecurrentWithGenerate(Recurrent, transformers.GenerationMixin):
    """The same model as `generate` and TRL need it, for use as a reference."""

    def forward(self, input_ids, attention_mask=None, **unused):
        output = super().forward(input_ids)
        output["last_hidden_state"] = self.states(input_ids)
        return output

    def get_output_embeddings(self):
        return self.out


def recurrent():
    return Recurrent(RecurrentConfig()), tokenizer()


def save_model(name, folder, **overrides):
    kind, options = _ARCHITECTURES[name]
    options = {"vocab_size": vocabulary(), **SHAPE, **options, **overrides}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # As initialized, every head forgets within a few tokens, which hides a lost state.
            parameter.data = torch.logspace(-3, 0, parameter.numel()).log().view_as(parameter)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def load_policy(name, folder_of, rank=4, device="cpu", precision="float32", max_pixels=None):
    """A policy whose adapter is not at its start, where half of the gradients would be zero."""
    source = Source(name, recurrent) if name == "no-cache" else Source(str(folder_of(name)))
    lora = Lora(rank, 2 * rank, "all-linear", seed=0) if rank else None
    policy = TrainableModel(
        source, choose_placement(device, precision), lora, max_pixels=max_pixels
    )
    if rank:
        nudge(policy, 0.05)
    return policy


@torch.no_grad()
def nudge(policy, size):
    generator = torch.Generator().manual_seed(policy.version)
    for parameter in policy.trainable.values():
        parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


@contextlib.contextmanager
def unfused_layers(model):
    fused = {m: vars(m).pop("forward") for m in model.modules() if "forward" in vars(m)}
    yield
    for module, forward in fused.items():
        module.forward = forward


def plain_logprobs(policy, ids, temperature=1.0):
    """Log-probs [len(ids) - 1, vocabulary] by the model's own forward pass on one sequence."""
    network = policy.network
    with network.placement.autocast(), unfused_layers(network.model):
        logits = network.model(
            input_ids=torch.tensor([ids], device=network.placement.device)
        ).logits
    return (logits[0, :-1].float() / temperature).log_softmax(-1)


def accumulator(
    network, loss, temperature, token_budget, prefix_tree=True, average="token", **terms
):
    runner = LogprobRunner(network, temperature, token_budget, prefix_tree)
    return GradientAccumulator(runner, Objective(loss, **terms), average)


def take_gradient(policy):
    """All gradients as one vector. Clears them."""
    parameters = policy.trainable.values()
    flat = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    policy.network.model.zero_grad()
    return torch.cat(flat)


def tolerance(name, device):
    """The relative error that rounding explains in a float32 gradient.

    Changing the last bit of Qwen3.5's weights moves its gradient by 3e-5, and a GPU's kernels
    round differently for each shape of batch.
    """
    return 1e-4 if name.startswith(("qwen3.5", "qwen3_5")) and device == "cuda" else 1e-5


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())
