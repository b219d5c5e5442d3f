"""Pictures on their way to `eval --url` and to judges."""

import base64
import html
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import pytest
import torch

import grpohub as gh
import vision
from pictures.shapes import LATER, Look
from vision import picture, png, user

REFUSAL = 400, {"error": {"message": "no"}}


def answer(text):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            httpd.requests.append(messages)
            status, reply = httpd.answer(messages)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests = []
        httpd.answer = lambda messages: answer("Yes")
        httpd.options = {"url": f"http://127.0.0.1:{httpd.server_port}/v1", "model": "m"}
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def decoded(message):
    """The message's texts and PIL images."""
    if isinstance(message["content"], str):
        return [message["content"]]
    return [
        part["text"] if part["type"] == "text" else opened(part["image_url"]["url"])
        for part in message["content"]
    ]


def opened(uri):
    return PIL.Image.open(io.BytesIO(base64.b64decode(uri.split(",")[1]))).convert("RGB")


def images_in(*messages):
    return [part for message in messages for part in decoded(message) if not isinstance(part, str)]


def evaluate(server, env=Look, settings=()):
    return gh.evaluate(env, **server.options, settings={"eval.tasks": 1, **dict(settings)})


def test_an_endpoint_gets_each_picture_in_its_place_and_within_max_pixels(server):
    (episode,) = evaluate(server).episodes
    first, _, later = server.requests[-1]
    assert decoded(first) == ["Before", picture(int(episode.task.id[1:])), "after?"]
    assert decoded(later) == ["Now", LATER]
    evaluate(server, settings={"vision.max_pixels": 192})
    assert [image.size for image in images_in(*server.requests[-1])] == [(16, 12), (13, 13)]


@pytest.mark.parametrize(
    "refuses",
    [bool, lambda images: len(images) > 1, lambda images: any(i.width == 32 for i in images)],
    ids=["any", "a second one", "a large one"],
)
def test_an_endpoint_that_refuses_pictures_stops_the_evaluation(server, refuses):
    server.answer = lambda messages: REFUSAL if refuses(images_in(*messages)) else answer("a")
    with pytest.raises(gh.RunError, match=r"task 't10\d': it refuses the request's .*picture"):
        evaluate(server)


def test_a_context_that_the_replies_fill_still_ends_the_episode_with_a_score(server):
    server.answer = lambda messages: REFUSAL if "wordy" in str(messages) else answer("wordy")
    (episode,) = evaluate(server).episodes
    assert episode.stop == "max_context"
    assert episode.reward is not None


@pytest.mark.parametrize("takes_it", [True, False])
def test_a_tools_picture_follows_as_the_users_only_where_the_endpoint_refuses_it(server, takes_it):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    prompt = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        user("Seen:", LATER, role="tool") | {"tool_call_id": "c"},
    ]

    class Shown(gh.SingleTurnEnv):
        rewards = {"exact-match": 1.0}

        def tasks(self, split):
            return [gh.Task(split, prompt, "a")]

    server.answer = lambda sent: answer("a") if takes_it or not images_in(sent[1]) else REFUSAL
    assert evaluate(server, Shown).reward == 1
    sent = [(message["role"], decoded(message)) for message in server.requests[-1][1:]]
    moved = [("tool", ["Seen:\n[picture]"]), ("user", [LATER])]
    assert sent == ([("tool", ["Seen:", LATER])] if takes_it else moved)


def test_the_client_takes_every_form_of_a_picture_and_refuses_a_damaged_one(server):
    picture(0).save("a.tiff")
    client = gh.ChatClient(**server.options)
    client.complete([user(picture(0), png(picture(0)), "a.tiff") | {"name": "n"}], {})
    client.complete([{"role": "user", "content": [{"type": "image", "image": "a.tiff"}]}], {})
    assert images_in(*server.requests[0], *server.requests[1]) == [picture(0)] * 3
    with pytest.raises(gh.ChatClient.Error, match="damaged"):
        client.complete([user(png(picture(0))[:100])], {})


def episode(seed=0, later=None, reply="A cat.", **fields):
    task = gh.Task("t", [user("Before <", picture(seed), "after?")], data={"goal": picture(7)})
    messages = [user("Before <", png(picture(seed)), "after?")]
    if later is not None:
        messages += [{"role": "assistant", "content": "Hm."}, user("Now", png(picture(later)))]
    return gh.Episode(task, [*messages, {"role": "assistant", "content": reply}], **fields)


@pytest.mark.parametrize(
    ("sees", "opens", "closes"),
    [
        (
            "trajectory",
            '<trajectory>\n<message role="assistant">\nHm.\n</message>\n<message role="user">\n',
            "\n</message>\n</trajectory>",
        ),
        ("reply", "<observations>\nuser: ", "\n</observations>"),
    ],
)
def test_a_judge_sees_the_pictures_in_their_places_and_caches_by_them(server, sees, opens, closes):
    judge = gh.get_reward("judge", **server.options, sees=sees)
    for judged in (episode(0, 1), episode(0, 1), episode(2, 1), episode(0, 3)):
        assert judge(judged) == 1
    shown = [images_in(*messages) for messages in server.requests]
    assert shown == [[picture(a), picture(b)] for a, b in ((0, 1), (2, 1), (0, 3))]
    before, _, between, _, after = decoded(server.requests[0][0])
    assert before.endswith("<task>\nuser: Before &lt;")
    assert between == f"after?\n</task>\n{opens}Now"
    assert after.startswith(f"{closes}\n<reply>\nA cat.\n</reply>\n")


def test_a_judge_sees_a_picture_that_only_the_task_or_only_the_episode_has(server):
    judge = gh.get_reward("judge", **server.options, question="Is it like {goal}?")
    whole = episode()
    judge(gh.Episode(whole.task, [], reply="One."))
    judge(gh.Episode(gh.Task("t", "Look.", data=whole.task.data), whole.messages))
    assert [images_in(*messages) for messages in server.requests] == [[picture(0), picture(7)]] * 2


def test_a_pairwise_judge_sees_the_task_once_and_each_episodes_own_later_pictures(server):
    def prefers_the_first_seed(messages):
        task, first, second = images_in(*messages)
        assert task == picture(0)
        assert picture(1) in (first, second)
        return answer("A" if first == picture(1) else "B")

    server.answer = prefers_the_first_seed
    judge = gh.get_reward("pairwise-judge", **server.options)
    assert judge([episode(0, 2), episode(0, 1)]) == [0, 1]


def test_a_judge_of_a_drawing_sees_the_tasks_picture_but_no_earlier_drawing(server):
    drawn = episode(0, later=1, attachments={"drawing": (png(picture(2)), "image/png")})
    gh.get_reward("judge", **server.options, image="drawing")(drawn)
    gh.get_reward("judge", **server.options, image="drawing", question="Good?")(drawn)
    shown = [images_in(*messages) for messages in server.requests]
    assert shown == [[picture(2), picture(0)], [picture(2)]]


def test_a_judges_server_that_takes_no_pictures_leaves_the_episode_unscored(server):
    server.answer = lambda messages: REFUSAL if images_in(*messages) else answer("Yes")
    judge = gh.get_reward("judge", **server.options)
    assert judge(episode()) is None
    assert "must take pictures" in judge.last_failure


def test_a_ranking_judge_sees_the_tasks_picture_once_and_each_episodes_own(server):
    server.answer = lambda messages: answer(
        "A=90, B=10" if images_in(*messages)[-2] == picture(1) else "A=10, B=90"
    )
    judge = gh.get_reward("ranking-judge", **server.options)
    assert judge([episode(0, 2), episode(0, 1)]) == [0.1, 0.9]
    assert len(images_in(*server.requests[0])) == 3
    drawn = [episode(attachments={"drawing": (png(picture(n)), "image/png")}) for n in (1, 2)]
    judge = gh.get_reward("ranking-judge", **server.options, image="drawing", question="Good?")
    assert judge(drawn) == [0.9, 0.1]


def test_a_picture_that_the_environment_gave_only_one_episode_is_not_shown_as_the_task(server):
    task = gh.Task("t", "Look.")
    group = [gh.Episode(task, episode(n).messages) for n in (1, 2)]
    gh.get_reward("pairwise-judge", **server.options)(group)
    assert decoded(server.requests[0][0])[0].count("<task>\nLook.\n</task>") == 1
    assert images_in(*server.requests[0]) in ([picture(1), picture(2)], [picture(2), picture(1)])


@pytest.mark.parametrize("name", ["judge", "pairwise-judge"])
def test_a_policy_cannot_escape_its_score_by_asking_for_many_pictures(server, name):
    verdict = answer("Yes" if name == "judge" else "A")
    server.answer = lambda messages: REFUSAL if len(images_in(*messages)) > 3 else verdict
    modest = episode(0, 1)
    *start, reply = modest.messages
    greedy = gh.Episode(modest.task, [*start, *start[1:] * 4, reply])
    judge = gh.get_reward(name, **server.options)
    scores = [judge(greedy), judge(modest)] if name == "judge" else judge([greedy, modest])
    assert scores == [0, 1]


@pytest.mark.parametrize(
    "value",
    [
        "data:image/svg+xml,<svg/>",
        [{"type": "image", "url": "https://example.com/a.png"}],
        {"type": "image", "path": "a.png"},
        {"type": "image", "id": 3},
    ],
)
def test_data_that_only_names_a_picture_reaches_a_judge_as_text(server, value):
    picture(0).save("a.png")
    judge = gh.get_reward("judge", **server.options, question="{value}")
    assert judge(gh.Episode(gh.Task("t", "?", data={"value": value}), [], reply="a")) == 1
    assert html.escape(str(value), quote=False) in server.requests[0][0]["content"]


def test_a_local_judge_of_text_refuses_a_picture_and_names_the_task(llama):
    judge = gh.get_reward("judge", model=llama, device="cpu", verdicts={"a": 1, "b": 0})
    with pytest.raises(gh.UsageError, match=r"task 't' has a picture, but .* reads only text"):
        judge(episode())


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
def test_a_local_judge_reads_what_transformers_gives_for_the_pictures(vision_folder_of, name):
    from grpohub_rewards.judges.local import LocalJudge
    from grpohub_rewards.judges.verdicts import Picture

    folder = vision_folder_of(name)
    judge = LocalJudge(str(folder), multimodal=False, device="cpu")
    processor = vision.processor_of(name, folder)
    processor.image_processor.do_image_splitting = False
    expected = processor.apply_chat_template(
        [user("A", picture(0), "B", picture(1), "C")],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    inputs = judge._inputs(("A", Picture(png(picture(0))), "B", Picture(png(picture(1))), "C"))
    assert torch.equal(inputs["input_ids"], expected["input_ids"])
    assert torch.equal(inputs["pixel_values"], expected["pixel_values"])
    assert "pixel_values" not in judge._inputs(("Only text",))


def test_the_code_of_a_prompt_with_a_picture_is_found():
    stub = 'import math\n\ndef helper():\n    return 2\n\ndef f():\n    """Two."""\n'
    data = {"entry_point": "f", "test": "def check(candidate):\n    assert candidate() == helper()"}
    task = gh.Task("t", [user(picture(0), stub)], data=data)
    reply = "def f():\n    return math.floor(2.5)"
    assert gh.get_reward("unit-tests")(gh.Episode(task, [], reply=reply)) == 1
