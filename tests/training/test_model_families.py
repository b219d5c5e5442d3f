"""Each model family, from its chat template to its export."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import families
import grpohub as gh
import templates
from calculator import Calculator
from grpohub.chat.token_history import TokenHistory
from grpohub.tools.export import export
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import Message
from grpohub.types.tool_calls import as_message, call_id, read_calls

SETTINGS = {
    "batch.prompts": 2,
    "batch.group_size": 3,
    "sampling.max_tokens": 5,
    "sampling.temperature": 0.8,
    "eval.every": 0,
    "lora.rank": 4,
    "optimizer.lr": 0.02,
    "optimizer.warmup": 0,
    "device": "cpu",
}


class TwoTurns(gh.Env):
    max_turns = 2
    rewards = {"noise": 1.0}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{split} {'hello ' * n}") for n in range(2)]

    def step(self, action):
        return "And then?", 0.0, False, False, {}


def assert_two_tool_rounds_render_as_the_template_does(family):
    chat = templates.chat_of(family.template, enable_thinking=True)
    assert chat.tool_format.native == family.native_tools
    tools = Calculator().tool_schemas
    tokens = TokenHistory(chat, tools)
    messages = [Message.of("system", "Be brief."), Message.of("user", "Add.")]
    for turn in (1, 2):
        tokens.prompt(messages)
        text = Calculator.write_call("add", numbers=[turn, 2], note="7")
        reasoning = f"Round {turn}." if chat.takes_thinking_fields else ""
        call = as_message(text, turn).to_dict()
        if reasoning:
            call |= {"reasoning_content": reasoning, "thinking": reasoning}
        (call,) = parse_observation([call])
        reply = tokens.add_completion(tokens.tokenize_reply(call))
        assert (read_calls(reply.text), reply.reasoning) == (read_calls(text), reasoning)
        result = Message.from_dict(
            {"role": "tool", "tool_call_id": call_id(turn, 0), "name": "add", "content": "3"}
        )
        messages += [call, result]
    expected = chat.codec.tokenizer.apply_chat_template(
        chat.tool_format.adapt(messages, tools, is_start=True),
        tools=chat.tool_format.adapt_tools(tools) or None,
        add_generation_prompt=True,
        enable_thinking=True,
        tokenize=False,
    )
    assert chat.codec.decode(tokens.prompt(messages).ids) == expected


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.long] * ("Granite" in n)) for n in families.FAMILIES],
)
def test_a_family_renders_tools_trains_and_exports(name, trained_on, read_lines, caplog):
    family = families.FAMILIES[name]
    assert_two_tool_rounds_render_as_the_template_does(family)

    folder = families.save_model(name, Path("model").resolve())
    with caplog.at_level("INFO", "grpohub"):
        result = gh.train(TwoTurns, model=folder, steps=1, settings=SETTINGS, quiet=True)
    assert "Trainer fast paths: prefix tree" in caplog.text
    assert "Sampler fast paths: prefix caching" in caplog.text
    (metrics,) = read_lines(result.path / "metrics.jsonl")
    assert metrics["staleness/kl"] < 1e-8 and metrics["grad_norm"] > 0

    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    base = model_class.from_pretrained(folder)
    branch = trained_on[0].branches[-1]
    ids = torch.tensor([branch.ids])
    with torch.no_grad():
        before = base(ids).logits[0]
        sampled = torch.tensor(branch.trained)
        logprobs = (before / 0.8).log_softmax(-1)[sampled - 1, ids[0, sampled]]
        assert logprobs.tolist() == pytest.approx(branch.logprobs, abs=2e-4)

        export(result.path, Path("export"))
        trained = peft.PeftModel.from_pretrained(base, result.checkpoint)(ids).logits[0]
        exported = model_class.from_pretrained("export")(ids).logits[0]
    assert (exported - trained).norm() < 1e-3 * (before - trained).norm()
