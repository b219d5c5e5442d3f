"""What a row holds for the model reaches it: context, system message, options and tools."""

import json
from pathlib import Path

import polars as pl
import pytest

import grpohub as gh
import tiny

QUESTION = "Which one flies?"
USER = {"role": "user", "content": QUESTION}
ANIMALS = ["eel", "owl", "cow"]
ASKED = f"{QUESTION}\n\nA. eel\nB. owl\nC. cow\n\nAnswer with the letter of the right option."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}


def dataset(*rows, **options):
    return gh.make("dataset", rows=list(rows), held_out=1, **options)


def tasks(*rows, **options):
    return list(dataset(*rows, **options).tasks("eval"))


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("columns", "options", "prompt"),
    [
        ({"Context": "Owls fly."}, {}, f"Owls fly.\n\n{QUESTION}"),
        ({"documents": ["One.", "Two."]}, {}, f"One.\n\nTwo.\n\n{QUESTION}"),
        ({"input": "eel, owl"}, {}, f"{QUESTION}\n\neel, owl"),
        ({"input": "one flies"}, {}, QUESTION),
        ({"input": "on"}, {}, f"{QUESTION}\n\non"),
        ({"context": " ", "input": None, "choices": [], "tools": []}, {}, QUESTION),
        ({"system": "Be brief."}, {}, [system("Be brief."), USER]),
        ({"prompt": [system("Two."), USER], "system": "One."}, {}, [system("One.\n\nTwo."), USER]),
        ({"prompt": [system("One."), USER], "system": "One."}, {}, [system("One."), USER]),
        ({"prompt": [USER], "passage": "Hm."}, {}, [{**USER, "content": f"Hm.\n\n{QUESTION}"}]),
        ({"context": "Hm."}, {"prompt": "{prompt} ({context})"}, f"{QUESTION} (Hm.)"),
        ({"context": "Hm."}, {"prompt": "Q: {prompt}"}, f"Hm.\n\nQ: {QUESTION}"),
        ({"context": "Hm.", "input": "!"}, {"ignore": "context"}, f"{QUESTION}\n\n!"),
        ({"context": "Hm.", "system": "!", "choices": ANIMALS}, {"version": 1}, QUESTION),
        ({"a": 1, "b": 2, "c": 3}, {}, QUESTION),
    ],
)
def test_the_other_columns_are_in_the_prompt_once(columns, options, prompt):
    (task,) = tasks({"prompt": QUESTION, "answer": "owl", **columns}, **options)
    assert task.prompt == prompt
    assert task.data.keys() >= columns.keys() - {"prompt"}


def test_alpacas_history_comes_before_its_instruction():
    row = {"instruction": "Add 2 to it.", "output": "5", "system": "Count."}
    (task,) = tasks({**row, "history": [["Pick a number.", "3"]]})
    assert [(message["role"], message["content"]) for message in task.prompt] == [
        ("system", "Count."),
        ("user", "Pick a number."),
        ("assistant", "3"),
        ("user", "Add 2 to it."),
    ]
    with pytest.raises(gh.UsageError, match=r"env\.ignore=history"):
        tasks({**row, "history": "long"})


def test_alpacas_input_is_added_even_if_the_instruction_has_its_words():
    (task,) = tasks({"instruction": "Add 2 to the number.", "input": "2", "output": "4"})
    assert task.prompt == "Add 2 to the number.\n\n2"


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ANIMALS, "answer": "(b)"},
        {"options": json.dumps(ANIMALS), "answer": "B"},
        {"options": str(ANIMALS), "answer": "B"},
        {"options": ["A)eel", "B) owl", "(C) cow"], "answer": "B"},
        {"options": {"A": "eel", "B": "owl", "C": "cow", "D": None}, "answer": "B"},
        {"choices": {"text": ANIMALS, "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": [{"label": k, "text": v} for k, v in zip("ABC", ANIMALS, strict=True)]},
        {"A": "eel", "B": "owl", "C": "cow"},
        {"a": "eel", "b": "owl", "c": "cow"},
        {"option_c": "cow", "option_a": "eel", "option_b": "owl"},
    ],
)
def test_options_are_listed_and_the_answer_is_a_letter(columns):
    answer = {} if "answerKey" in columns else {"answer": "B"}
    (task,) = tasks({"question": QUESTION, **answer, **columns})
    assert (task.prompt, task.answer) == (ASKED, "B")


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (ANIMALS, [2, 0], ["C", "A"]),
        (ANIMALS, [2, 3], ["B", "C"]),
        (ANIMALS, ["owl", "cow"], ["owl", "cow"]),
        (ANIMALS, ["It is the owl.", "B"], ["It is the owl.", "B"]),
        ([2, 1, 7], [2, 7], ["2", "7"]),
        ([2, 1, 7], [2, 0], ["C", "A"]),
    ],
)
def test_all_rows_together_decide_what_an_answer_means(choices, answers, expected):
    found = tasks(*({"question": QUESTION, "choices": choices, "answer": a} for a in answers))
    assert [task.answer for task in found] == expected
    assert all(str(choice) in found[0].prompt for choice in choices)
    assert ("the letter" in found[0].prompt) == (expected[0] in "ABC")


@pytest.mark.parametrize(
    ("choices", "answer_format", "expected"),
    [
        (ANIMALS, "0-based", ["B", "C"]),
        (ANIMALS, "1-based", ["A", "B"]),
        ([2, 1], "text", ["1", "2"]),
    ],
)
def test_answers_that_can_be_read_in_two_ways_need_their_format(choices, answer_format, expected):
    rows = [{"question": QUESTION, "choices": choices, "answer": answer} for answer in (1, 2)]
    with pytest.raises(gh.UsageError, match=rf"'choices'.*env\.answer_format.*{answer_format}"):
        tasks(*rows)
    assert [task.answer for task in tasks(*rows, answer_format=answer_format)] == expected


def test_one_stray_answer_does_not_turn_the_others_into_free_text():
    rows = [{"question": QUESTION, "choices": ANIMALS, "answer": a} for a in (0, 2, "n/a")]
    with pytest.raises(gh.UsageError, match="row 3: the answer n/a is none"):
        tasks(*rows)
    assert tasks(*rows, answer_format="other")[2].answer == "n/a"


def test_an_empty_option_keeps_its_number():
    row = {"question": QUESTION, "choices": ["eel", "", "owl", "cow"], "answer": 2}
    (task,) = tasks(row, answer_format="0-based")
    assert f"{task.answer}. owl" in task.prompt


@pytest.mark.parametrize(
    "cell",
    [
        lambda answer: answer,
        lambda answer: f"Add them.\n#### {answer}",
        lambda answer: f"So it is $\\boxed{{{answer}}}$.",
        lambda answer: {"topic": "sums", "check": {"result": answer}},
        lambda answer: [USER, {"role": "assistant", "content": str(answer)}],
    ],
)
def test_a_column_that_holds_the_answers_is_not_shown(cell):
    rows = [{"prompt": f"{n} + {n}?", "context": cell(2 * n), "answer": 2 * n} for n in (3, 4)]
    with pytest.raises(gh.UsageError, match=r"holds the answer in 2 of 2.*env\.ignore=context"):
        tasks(*rows)
    assert tasks(*rows, ignore="context")[0].prompt == "3 + 3?"
    assert "6" in tasks(*rows, prompt="{prompt} {context}")[0].prompt


def test_a_text_to_correct_may_be_right_already():
    rows = [{"instruction": "Correct it.", "input": text, "output": "Hi"} for text in ("Hi", "Hj")]
    assert [task.prompt[-2:] for task in tasks(*rows)] == ["Hi", "Hj"]


def conversations(*rows):
    Path("talk.json").write_text(json.dumps(rows))
    stored = gh.make("dataset", path="talk.json").conversations(lambda _, row: json.dumps(row))
    return [json.loads(line)["messages"] for _, line, _ in stored]


def test_sft_shows_a_context_that_the_reply_quotes():
    reply = {"role": "assistant", "content": "It says: Owls fly."}
    (messages,) = conversations({"messages": [USER, reply], "context": "Owls fly."})
    assert messages[0]["content"] == f"Owls fly.\n\n{QUESTION}"


def test_sft_learns_an_options_letter_and_not_its_number():
    (messages,) = conversations({"messages": [USER], "choices": ANIMALS, "answer": 0})
    assert [message["content"] for message in messages] == [ASKED, "A"]


def test_options_that_the_prompt_lists_are_not_repeated():
    question = "Which one flies? (A) eel (B) owl (C) cow"
    (task,) = tasks(
        {"question": question, "choices": ANIMALS, "answer": 1}, answer_format="0-based"
    )
    assert (task.prompt, task.answer) == (question, "B")


@pytest.mark.parametrize(
    "cell",
    [
        [TOOL],
        json.dumps([FUNCTION]),
        [{**FUNCTION, "parameters": {"city": {"type": "string", "enum": None}}}],
    ],
)
def test_an_episode_has_the_tools_of_its_row(cell):
    env = dataset({"prompt": "a", "tools": cell}, {"prompt": "b", "tools": None})
    for task, tools in zip(env.tasks("eval"), ([TOOL], []), strict=True):
        env.reset(options={"task": task})
        assert env.tool_schemas == tools


def test_a_last_reply_keeps_its_calls_as_the_answer():
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    reply = {"role": "assistant", "content": "One moment.", "tool_calls": [call]}
    expected = (
        'One moment.\n<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    )
    for row in ({"messages": [USER, reply]}, {"prompt": [USER], "completion": [reply]}):
        assert tasks(row)[0].answer == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tools": ["calculator"]}, "env.ignore=tools"),
        ({"options": {"temperature": 0.2}}, "env.ignore=options"),
        ({"choices": {"text": ANIMALS, "label": [0, 1, 0]}}, "env.ignore=choices"),
        ({"choices": ANIMALS, "answer": 9}, "9 is none of the 3 options"),
        ({"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}, "chat template"),
        ({"prompt": "<s>[INST] Hi [/INST]"}, "chat template"),
        ({"answer": {"role": "assistant", "content": "eel", "weight": 0}}, "not to be learned"),
    ],
)
def test_what_cannot_be_used_is_refused(columns, message):
    row = {"prompt": QUESTION, "answer": "owl", **columns}
    with pytest.raises(gh.UsageError, match=f"row 1: .*{message}"):
        tasks(row)
    assert tasks(row, version=1)


def test_a_prompt_may_speak_of_special_tokens():
    prompt = "What are <|im_start|> and <|im_end|>?"
    assert tasks({"prompt": prompt})[0].prompt == prompt


@pytest.mark.parametrize("source", ["object", "parquet", "folder"])
def test_a_class_label_is_its_name_and_rewards_keep_its_number(source):
    datasets = pytest.importorskip("datasets")
    mood = datasets.ClassLabel(names=["sad", "glad"])
    text = datasets.Value("string")
    features = datasets.Features(prompt=text, answer=mood, past={"moods": datasets.List(mood)})
    rows = [{"prompt": "Hooray", "answer": 1, "past": {"moods": [0, 1]}}]
    table = datasets.Dataset.from_list(rows, features=features)
    table.to_parquet("moods.parquet")
    table.save_to_disk("moods")
    given = {"object": {"rows": table}, "parquet": {"path": "moods.parquet"}}.get(
        source, {"path": "moods"}
    )
    options = {"prompt": "{prompt} {past.moods}", "held_out": 1, **given}
    (task,) = gh.make("dataset", **options).tasks("eval")
    assert (task.prompt, task.answer, task.data["answer"]) == ('Hooray ["sad", "glad"]', "glad", 1)
    (task,) = gh.make("dataset", version=1, **options).tasks("eval")
    assert (task.prompt, task.answer) == ("Hooray [0, 1]", "1")


def test_a_class_label_picks_an_option_and_a_hidden_one_is_refused():
    datasets = pytest.importorskip("datasets")

    def load(number):
        rows = [{"question": QUESTION, "choices": ANIMALS, "answer": number}]
        label = datasets.ClassLabel(names=["1", "2", "3"])
        table = datasets.Dataset.from_list(rows).cast_column("answer", label)
        return gh.make("dataset", rows=table, held_out=1).tasks("eval")[0]

    assert (load(1).prompt, load(1).answer) == (ASKED, "B")
    with pytest.raises(gh.UsageError, match="the label is -1"):
        load(-1)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(["train", "dev", "Test"], "Test"), (["train", "validation"], "validation"), (["x"], "x")],
)
def test_eval_path_means_the_held_out_split(splits, expected):
    Path("bench.json").write_text(json.dumps({name: [{"prompt": name}] for name in splits}))
    assert gh.make("dataset", eval_path="bench.json").tasks("eval")[0].prompt == expected


def test_eval_path_without_a_held_out_split_asks_for_one():
    Path("bench.json").write_text(json.dumps({name: [{"prompt": name}] for name in ("train", "b")}))
    with pytest.raises(gh.UsageError, match=r"env\.eval_split=NAME"):
        gh.make("dataset", eval_path="bench.json").tasks("eval")


def test_a_subset_belongs_to_the_dataset_that_has_it(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(Path("cache").absolute()))
    for file in ("sums/easy", "sums/hard", "bench/train", "bench/test"):
        Path(file).parent.mkdir(exist_ok=True)
        pl.DataFrame({"prompt": [file]}).write_parquet(f"{file}.parquet")
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in ("easy", "hard")]
    Path("sums/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    def prompts(**options):
        env = gh.make("dataset", path="sums", **options)
        return [env.tasks(split)[0].prompt for split in ("train", "eval")]

    assert prompts(subset="easy", eval_path="bench") == ["sums/easy", "bench/test"]
    assert prompts(subset="easy", eval_subset="hard") == ["sums/easy", "sums/hard"]
    for options in ({}, {"subset": "eazy"}, {"subset": "easy", "eval_subset": "eazy"}):
        with pytest.raises(gh.UsageError, match="'easy', 'hard'; name one"):
            prompts(**options)


def test_a_rows_tools_reach_the_model_and_its_calls_are_read(llama, trained_on):
    call = gh.ToolEnv.write_call("weather", city="Oslo")
    rows = [{"prompt": f"Day {n}?", "tools": [TOOL], "answer": call} for n in range(2)]
    settings = {"device": "cpu", "eval.every": 0, "batch.prompts": 1}
    gh.sft(rows, model=llama, steps=1, quiet=True, settings=settings)
    assert "weather(city: string)" in tiny.tokenizer().decode(trained_on[0].branches[0].ids)
    (episode,) = gh.evaluate(rows, solve=True).episodes
    assert (episode.reward, len(episode.messages[-1]["tool_calls"])) == (1, 1)
