"""Base models: `chat.template` and `sampling.stop`."""

import itertools
from pathlib import Path

import pytest
import tokenizers
import transformers

import grpohub as gh
import tiny
from grpohub.chat.codec import Codec
from grpohub.model.chat_templates import read_template, set_template
from grpohub.types.stop_strings import cut_at_stop

SMALL = {"batch.prompts": 2, "batch.group_size": 4, "sampling.max_tokens": 6, "eval.tasks": 2}


class Sums(gh.SingleTurnEnv):
    rewards = {"noise": 1.0}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{n} and {len(split)} make") for n in range(4)]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(
        vocab_size=tiny.vocabulary(), n_embd=32, n_layer=2, n_head=2, eos_token_id=tiny.END
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tiny.tokenizer(template=None).save_pretrained(folder)
    return str(folder)


def prompts_of(samples):
    branches = (branch for sample in samples for branch in sample.branches)
    return {tiny.tokenizer().decode(branch.ids[: branch.trained[0]]) for branch in branches}


def test_the_error_for_a_model_without_a_template_names_the_setting(gpt2):
    with pytest.raises(gh.UsageError, match=r"chat\.template.*plain"):
        gh.evaluate(Sums, model=gpt2)


def test_plain_continues_the_prompt_and_the_run_keeps_the_template(gpt2, trained_on):
    settings = SMALL | {"chat.template": "plain", "chat.system": "Sums."}
    gh.train(Sums, model=gpt2, steps=1, out="run", settings=settings, quiet=True)
    assert prompts_of(trained_on) <= {f"Sums.\n\n{n} and 5 make" for n in range(4)}
    assert trained_on
    assert gh.evaluate(Sums, model="run", settings=SMALL).reward is not None


def test_plain_starts_with_the_token_that_the_tokenizer_puts_first():
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", tiny.END_OF_TEXT)]
    )
    set_template(tokenizer, read_template("plain"))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], return_dict=False)
    assert ids == tokenizer.encode("hello")


@pytest.mark.parametrize("kind", ["file", "model"])
def test_a_template_comes_from_a_file_or_another_model(kind, gpt2, llama, trained_on):
    saved_on_windows = b"\xef\xbb\xbf" + tiny.CHATML.encode().replace(b"\n", b"\r\n")
    Path("chat.jinja").write_bytes(saved_on_windows)
    template = "chat.jinja" if kind == "file" else llama
    settings = SMALL | {"chat.template": template, "eval.every": 0}
    gh.train(Sums, model=gpt2, steps=1, settings=settings, quiet=True)
    turn = "<|im_start|>user\n{} and 5 make<|im_end|>\n<|im_start|>assistant\n"
    assert trained_on and prompts_of(trained_on) <= {turn.format(n) for n in range(4)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.jinja", None, "No such file"),
        ("wide.jinja", "{{ x }}".encode("utf-16"), "utf-8"),
        ("huge.jinja", b" " * 1_000_001, "over the limit"),
        ("broken.jinja", b"{% for", "chat template refuses"),
        ("empty.jinja", b"", "empty"),
    ],
    ids=["missing", "utf-16", "huge", "broken", "empty"],
)
def test_a_bad_template_file_is_named(name, content, cause, gpt2):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(gh.UsageError, match=cause):
        gh.evaluate(Sums, model=gpt2, settings={"chat.template": name})


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "no-cache"])
def test_every_local_engine_stops_at_the_token_that_completes_a_string(name, folder_of):
    model = f"{tiny.__file__}:recurrent" if name == "no-cache" else str(folder_of(name))
    settings = {"sampling.max_tokens": 24, "eval.tasks": 2, "eval.draws": 4}
    free = gh.evaluate(Sums, model=model, settings=settings).episodes
    decode = tiny.tokenizer().decode
    pairs = (pair for e in free for pair in itertools.pairwise(e.completion_ids[2:-1]))
    stop = next(text for text in map(decode, pairs) if text.isascii() and text.isalnum())
    stopped = gh.evaluate(Sums, model=model, settings=settings | {"sampling.stop": stop}).episodes
    assert any(stop in episode.reply for episode in free)
    for before, after in zip(free, stopped, strict=True):
        ids = before.completion_ids
        end = next((n for n in range(len(ids) + 1) if stop in decode(ids[:n])), None)
        assert after.completion_ids == ids[:end]
        assert after.reply == before.reply.partition(stop)[0]
        assert after.cut_off == (before.cut_off and end is None)


@pytest.mark.parametrize("stop", ["\u3002", "a ", "\n\nQ:", "ell", "<|im_start|>"])
def test_a_stop_string_is_found_however_tokens_cut_it(stop):
    codec = Codec(tiny.tokenizer())
    ids = codec.encode(f"x h{stop}o and more")
    end = next(n for n in range(len(ids)) if stop in codec.decode(ids[:n]))
    assert codec.stop_strings(["never", stop]).first_end(ids) == end


@pytest.mark.parametrize(
    ("text", "kept"),
    [("<answer>4</answer>.", "<answer>4</answer>"), ("4\nQ: and</answer>", "4"), ("4", "4")],
)
def test_a_reply_loses_its_stop_string_unless_that_closes_a_tag(text, kept):
    assert cut_at_stop(text, ["</answer>", "\nQ:"]) == kept


def test_each_environment_of_a_mix_has_its_own_limit_and_stop_strings():
    from grpohub.config.mix import split_per_env

    own = {"max_tokens": 3, "stop": ["a"]}
    parts = split_per_env({"sampling": own | {"temperature": 2}})
    assert parts == ({"sampling": own}, {"sampling": {"temperature": 2}})


@pytest.mark.long
def test_gpt2_trains_with_the_plain_template(read_lines):
    settings = SMALL | {"chat.template": "plain", "sampling.stop": "\n", "eval.every": 0}
    gh.train(Sums, model="openai-community/gpt2", steps=2, out="run", settings=settings, quiet=True)
    steps = [line for line in read_lines(Path("run/metrics.jsonl")) if "staleness/kl" in line]
    assert len(steps) == 2
    assert all(line["staleness/kl"] < 1e-6 and line["grad_norm"] > 0 for line in steps)
