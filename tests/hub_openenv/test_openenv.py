"""plugins/openenv against real servers, with OpenEnv's own client as the reference."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import PIL.Image
import pytest

import grpohub as gh
import tiny

pytestmark = pytest.mark.own_venv
call = gh.ToolEnv.write_call
SMALL = {"batch.prompts": 1, "batch.group_size": 4, "sampling.max_tokens": 4, "eval.tasks": 2}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(port, **variables):
    command = [sys.executable, Path(__file__).with_name("servers.py"), str(port)]
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            while True:
                assert process.poll() is None, "the server did not start"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def url():
    with serving(free_port()) as address:
        yield address


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


def play(url, replies, seed=0, **options):
    env = gh.make(f"openenv:{url}", **options)
    return gh.play(env, env.tasks("eval")[seed], replies)


def own_clients_rewards(url, actions, seed=0):
    from openenv.core import GenericEnvClient

    with GenericEnvClient(base_url=url).sync() as client:
        client.reset(seed=seed)
        return [client.step(action).reward for action in actions]


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_an_action_is_a_tool_and_earns_what_openenvs_client_gets(url):
    actions = [{"by": 1}, {"by": 0}, {"by": 3}]
    episode = play(f"{url}/walk", [call("step", **action) for action in actions], seed=1)
    assert episode.info["rewards"] == own_clients_rewards(f"{url}/walk", actions, seed=1)
    assert (episode.reward, episode.stop, episode.metrics["done"]) == (9.75, "terminated", 1)
    assert results(episode)[0] == '{"position": 1, "goal": 4}'


def test_a_servers_own_tools_earn_what_openenvs_client_gets(url):
    episode = play(f"{url}/shout", [call("shout", text="hey"), call("shout"), "Done."])
    action = {"type": "call_tool", "tool_name": "shout", "arguments": {"text": "hey"}}
    expected = own_clients_rewards(f"{url}/shout", [action, action | {"arguments": {}}])
    assert episode.info["rewards"] == expected == [3, None]
    assert results(episode)[0] == "HEY"
    assert results(episode)[1].startswith("Error: ")


def text_and_colours(content):
    text, *images = content
    opened = (PIL.Image.open(io.BytesIO(part["image"])) for part in images)
    return text["text"], [image.getpixel((0, 0)) for image in opened]


def test_a_tools_picture_reaches_the_model_and_its_sound_is_refused(url):
    (content,) = results(play(f"{url}/camera", [call("take", text="red"), "Done."]))
    assert text_and_colours(content) == ("Here.\n[picture 1]", [(255, 0, 0)])
    episode = play(f"{url}/camera", [call("take", text="sound"), "Done."])
    assert episode.reward is None
    assert "task 'seed-0'" in episode.error and "audio/wav" in episode.error


def test_the_pictures_in_an_observation_reach_the_model_unless_hidden(url):
    text, colours = text_and_colours(play(f"{url}/screen", ["Done."]).messages[0]["content"])
    assert text.endswith('{"encoded": "[picture 1]", "rows": "[picture 2]"}')
    assert colours == [(255, 0, 0), (0, 0, 255)]
    episode = play(f"{url}/screen", ["Done."], hide=["encoded", "rows"])
    assert episode.messages[0]["content"].endswith("{}")


def test_mistakes_go_back_to_the_model(url):
    mistakes = [call("step", by="far"), call("step", by=7), call("jump"), "<tool_call>{"]
    episode = play(f"{url}/walk", [*mistakes, call("step", by=3) + call("step", by=1)])
    assert (episode.reward, episode.metrics["tool_errors"]) == (10, 4)
    assert results(episode)[0].startswith("Error: by: ")
    assert results(episode)[1] == "Error: too far"


def test_a_malformed_call_beside_a_good_one_is_reported(url):
    episode = play(f"{url}/walk", [call("step", by=1) + "<tool_call>{", "Done."])
    assert (episode.info["rewards"], episode.metrics["tool_errors"]) == ([-0.25], 1)
    (result,) = results(episode)
    assert result.startswith('{"position": 1') and "malformed" in result


def test_a_number_too_large_for_json_does_not_escape_the_penalty(url):
    overflow = '<tool_call>{"name": "step", "arguments": {"by": 1e999}}</tool_call>'
    episode = play(f"{url}/walk", [call("step", by=1), overflow, "Done."])
    assert (episode.error, episode.reward, episode.metrics["tool_errors"]) == (None, -8, 1)


def test_a_tools_empty_text_stays_empty(url):
    assert results(play(f"{url}/shout", [call("shout", text=""), "Done."])) == [""]


def test_an_action_that_ends_the_session_is_scored(url):
    episode = play(f"{url}/walk", [call("step", by=1), call("step", by=13)])
    assert (episode.reward, episode.stop) == (-8, "terminated")


def test_the_limit_on_turns_keeps_the_rewards_and_frees_the_session(url):
    for _ in range(2):
        episode = play(f"{url}/single", [call("step", by=1)])
        assert (episode.reward, episode.stop) == (-8, "max_turns")


def test_stopping_early_never_beats_a_costly_walk_to_the_goal(url):
    class Walkers(type(gh.make(f"openenv:{url}/walk"))):
        scripts = iter([[], [0], [-60], [-60, 63]])

        async def run(self, policy):
            self.moves = iter(next(self.scripts))
            await super().run(policy)

        def solve(self, messages):
            by = next(self.moves, None)
            return "I give up." if by is None else call("step", by=by)

    settings = {"eval.tasks": 1, "eval.draws": 4, "env.reset.seed": 0, "rollout.max_turns": 4}
    episodes = gh.evaluate(Walkers, solve=True, settings=settings).episodes
    assert [episode.reward for episode in episodes] == [4 * -15, 3 * -15, 4 * -15, -15 + 10]


def test_stopping_costs_nothing_where_steps_cost_nothing_unless_no_step_was_taken(url):
    assert play(f"{url}/shout", [call("shout", text="hey"), "Done."]).reward == 3
    assert play(f"{url}/shout", ["No."]).reward == -32


def test_a_server_that_ignores_the_seed_is_evaluated_but_not_trained_on(url, model):
    name = f"openenv:{url}/unseeded"
    with pytest.raises(gh.UsageError, match=r"ignores the seed.*\['goal'\].*env.random_starts"):
        gh.train(name, model=model)
    assert play(f"{url}/unseeded", ["No."]).error is None
    assert gh.make(name, random_starts=True).tasks("train")
    assert gh.make(name, hide=["goal"]).tasks("train")


def test_hidden_fields_do_not_reach_the_model(url):
    assert "secret" in play(f"{url}/walk", ["No."]).messages[0]["content"]
    assert "secret" not in play(f"{url}/walk", ["No."], hide=["metadata"]).messages[0]["content"]


def test_episodes_wait_for_a_full_server_for_longer_than_their_time_limit(url):
    class Solved(type(gh.make(f"openenv:{url}/single"))):
        def solve(self, messages):
            return call("step", by=1)

    # The episodes have 32 steps in all, so the last one waits for over twice its time limit.
    settings = {"eval.tasks": 8, "rollout.timeout": 3, "env.reset.seconds": 0.2}
    episodes = gh.evaluate(Solved, solve=True, settings=settings).episodes
    assert [(episode.error, episode.metrics.get("done")) for episode in episodes] == [(None, 1)] * 8


def test_a_killed_server_stops_the_run_which_then_resumes(model, tmp_path):
    port = free_port()
    run = {"model": model, "steps": 6, "out": tmp_path / "run", "quiet": True}
    run["settings"] = SMALL | {"eval.every": 0}
    # Three resets check the seed, and four are the first step's.
    with serving(port, DIE_AT_RESET="8") as url, pytest.raises(gh.RunError) as error:
        gh.train(f"openenv:{url}/single", **run)
    assert f"OpenEnv server at {url}" in str(error.value) and "--resume" in str(error.value)
    with serving(port):
        metrics = gh.train(f"openenv:{url}/single", resume=True, **run).metrics
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["reward/unscored"] for line in metrics] == [0] * 6


@pytest.mark.parametrize("address", ["127.0.0.1:1", "http://me:secret@127.0.0.1:1"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(gh.UsageError, match="http or https address"):
        gh.make(f"openenv:{address}")


def test_an_address_without_an_environment_is_refused(url):
    with pytest.raises(gh.UsageError, match="no OpenEnv server answers"):
        gh.evaluate(f"openenv:{url}/nothing", solve=True)
