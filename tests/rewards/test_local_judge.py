"""A judge in this process, with a tiny model whose output the tests steer."""

import warnings

import pytest
import torch

import grpohub as gh
from grpohub_rewards.judges.local import LocalJudge
from judging import called, worked

TASK = gh.Task("1", "Hi")


@pytest.mark.parametrize(("confused_by", "score"), [("odd", 0.25), ("<task>", None)])
def test_a_first_word_that_is_no_verdict_is_the_replys_fault_unless_it_comes_without_it(
    llama, monkeypatch, confused_by, score
):
    monkeypatch.setattr(LocalJudge, "_inputs", lambda self, prompt: prompt[0])
    monkeypatch.setattr(
        LocalJudge, "_first_word", lambda self, text: [("8" if confused_by in text else "a", 1.0)]
    )
    judge = gh.get_reward("judge", model=str(llama), device="cpu", verdicts={"a": 1, "b": 0.25})
    assert judge(gh.Episode(TASK, [], reply="odd")) == score


def test_the_word_after_a_blank_is_read_in_the_context_of_the_whole_prompt(llama, monkeypatch):
    judge = LocalJudge(str(llama), multimodal=False, device="cpu")
    inputs = judge._inputs(("Hi",))
    with torch.inference_mode():
        first = judge._model(**inputs).logits[:, -1:].argmax(-1)
        logits = judge._model(torch.cat([inputs["input_ids"], first], dim=1)).logits
    decoded = iter([" ", "a"])
    monkeypatch.setattr(judge._tokenizer, "batch_decode", lambda ids: [next(decoded)] * len(ids))
    with warnings.catch_warnings(action="error"):
        (_, probability), *_ = judge._first_word(inputs)
    assert probability == pytest.approx(logits[0, -1].softmax(-1).max().item(), rel=1e-4)


def test_a_groups_scores_are_the_mean_digits_of_one_answer(llama, monkeypatch):
    monkeypatch.setattr("grpohub_rewards.judges.verdicts.MIN_MASS", 0)
    judge = LocalJudge(str(llama), multimodal=False, device="cpu")
    tokenizer = judge._tokenizer
    monkeypatch.setattr("grpohub_rewards.judges.local.TOP_K", len(tokenizer))
    request = 'Answer only "A=N, B=N", where each N is a digit from 0 (worst) to 9 (best).'
    ids = judge._inputs((f"Hi\n{request}",))["input_ids"][0].tolist()
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    expected = {}
    for name in "AB":
        ids += tokenizer.encode(f"{name}=", add_special_tokens=False)
        with torch.inference_mode():
            probs = judge._model(torch.tensor([ids])).logits[0, -1, digits].softmax(-1)
        expected[name] = (probs @ torch.arange(10.0)).item() / 9
        ids += tokenizer.encode(f"{probs.argmax()}, ", add_special_tokens=False)
    assert judge.score(("Hi",), "AB") == pytest.approx(expected, abs=1e-5)


def test_tool_results_are_shortened_to_the_models_context(llama, monkeypatch):
    monkeypatch.setattr(LocalJudge, "_first_word", lambda self, inputs: [("a", 1.0)])
    judge = gh.get_reward("judge", model=str(llama), device="cpu", verdicts={"a": 1, "b": 0})
    monkeypatch.setattr(judge._backend._model.config, "max_position_embeddings", 1500)
    assert judge(worked(*called("cat", "q7" * 8000))) == 1
    assert judge(worked(*called("cat", "ok", path="q7" * 8000))) == 0
