"""The tree is tried on each model, not trusted."""

import pytest
import torch
import transformers

import tiny
from grpohub.model.device import choose_placement
from grpohub.model.probe import probe

SHAPE = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def verdict(model):
    return probe(model.eval(), choose_placement("cpu"), 64).no_tree


def test_a_hidden_mixing_of_neighbours_is_found_by_its_numbers(folder_of):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    assert verdict(model) is None
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert "differ from plain ones" in verdict(model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("mamba", {}),
        (
            "falcon_h1",
            {
                "num_key_value_heads": 2,
                "mamba_d_ssm": 16,
                "mamba_n_heads": 2,
                "mamba_d_state": 4,
                "mamba_chunk_size": 4,
            },
        ),
    ],
)
def test_models_with_attention_of_their_own_get_no_tree(kind, options):
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **options)
    assert verdict(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("kind", ["stablelm", "nemotron"])
def test_models_that_hand_no_arguments_down_to_their_attention_get_a_tree(kind):
    config = transformers.AutoConfig.for_model(
        kind, **SHAPE, num_key_value_heads=2, intermediate_size=8
    )
    assert verdict(transformers.AutoModelForCausalLM.from_config(config)) is None


def test_a_cpu_computes_in_float32_unless_told_otherwise():
    assert choose_placement("cpu").dtype == torch.float32
    assert choose_placement("cpu", "bfloat16").dtype == torch.bfloat16
    assert choose_placement().device.type in (tiny.DEVICES[-1], "mps")
