import json
from pathlib import Path

import pytest
import torch
import transformers

import grpohub as gh
import tiny
from calculator import Calculator
from countup import Countup
from letters import Letters

LINE = {
    "messages": [
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": "été"},
        {"role": "user", "content": "And then"},
        {"role": "assistant", "content": "<|im_end|>"},
    ]
}


@pytest.fixture
def sft(llama):
    def run(env, settings=(), **arguments):
        settings = {"device": "cpu", **dict(settings)}
        return gh.sft(env, model=llama, quiet=True, settings=settings, **{"steps": 1, **arguments})

    return run


def trained_text(samples):
    branches = (branch for sample in samples for branch in sample.branches)
    return [tiny.tokenizer().decode([b.ids[n] for n in b.trained]) for b in branches]


def test_the_loss_is_transformers_own_on_the_assistants_tokens(sft, llama, trained_on):
    loss = sft(Countup, {"batch.prompts": 1, "eval.every": 0}).metrics[0]["loss"]
    ((branch,),) = (sample.branches for sample in trained_on)
    ids, labels = torch.tensor([branch.ids]), torch.full((1, len(branch.ids)), -100)
    labels[0, branch.trained] = ids[0, branch.trained]
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert loss == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)
    first = int(trained_text(trained_on)[0].partition("<")[0])
    assert trained_text(trained_on) == ["".join(f"{first + n}<|im_end|>" for n in range(3))]


@pytest.mark.long
def test_a_warm_up_teaches_tool_calls_and_no_result_gets_loss_in_it_or_after(sft, trained_on):
    class Seen(Calculator):
        rewards = {
            "env": 1.0,
            "varied": gh.Reward(gh.group_reward(lambda group: [0.0, 1e-3][: len(group)])),
        }

        def tasks(self, split):
            return [gh.Task(split, "Add 1 and 2.", 3, {"numbers": [1, 2]})]

    settings = {"lora.rank": 0, "optimizer.lr": 0.01, "batch.prompts": 1, "eval.every": 999}
    warm = sft(Seen, settings, steps=150)
    assert (warm.before.reward, warm.after.reward) == (0, 1)
    calls = [Seen.write_call("add", numbers=[1, 2], note="7"), Seen.write_call("submit", answer=3)]
    expected = "".join(f"{call}<|im_end|>" for call in calls)
    assert set(trained_text(trained_on)) == {expected}

    trained_on.clear()
    settings = {
        "batch": {"prompts": 1, "group_size": 2},
        "sampling.temperature": 0.05,
        "device": "cpu",
    }
    assert (
        gh.train(Seen, model=warm.path, steps=1, settings=settings, quiet=True).before.reward == 1
    )
    assert trained_text(trained_on) == [expected] * 2
    assert '"sum":3' in tiny.tokenizer().decode(trained_on[0].branches[0].ids)


@pytest.mark.parametrize(
    "saved", [lambda text: text, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")]
)
def test_a_file_of_conversations_is_learned_however_it_was_saved(saved, sft, trained_on):
    Path("talk.jsonl").write_bytes(saved(json.dumps(LINE, ensure_ascii=False) + "\n").encode())
    result = sft(Letters, {"batch.prompts": 1}, data="talk.jsonl")
    assert trained_text(trained_on) == ["été<|im_end|><|im_end|><|im_end|>"]
    (branch,) = trained_on[0].branches
    assert [branch.ids[n] for n in branch.trained].count(tiny.END) == 2
    assert json.loads((result.path / "run.json").read_text())["command"] == "sft"


def test_a_files_tool_calls_are_written_in_the_models_format(sft, trained_on):
    episode = gh.play(
        Calculator(), Calculator().tasks("train")[1], [Calculator.write_call("submit", answer=3)]
    )
    episode.messages[1]["content"] = None
    Path("talk.jsonl").write_text(json.dumps({"messages": episode.messages}))
    sft(Calculator, {"batch.prompts": 1, "eval.every": 0}, data="talk.jsonl")
    assert trained_text(trained_on) == [f"{episode.reply}<|im_end|>"]


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (b'{"messages": [', "line 2: not valid JSON"),
        (b'{"text": "hi"}', "line 2: there is no column 'messages'"),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "line 2: .* an assistant message"),
        (b'{"messages": [{"role": "cat", "content": "hi"}]}', "line 2: .* role 'cat'"),
        (b"\xe9t\xe9", "line 2: not UTF-8"),
        (b"[" * 100_000, "line 2: the JSON nests too deeply"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_named_with_its_line(second_line, message, sft):
    Path("talk.jsonl").write_bytes(json.dumps(LINE).encode() + b"\n" + second_line)
    with pytest.raises(gh.UsageError, match=f"talk.jsonl, {message}"):
        sft(Letters, data="talk.jsonl")
    assert not Path("runs").exists()


def test_an_environment_without_solve_is_refused_before_a_model_loads():
    with pytest.raises(gh.UsageError, match="solve gives no reply"):
        gh.sft(Letters, model="owner/never-loaded")
