"""Checks that episodes run, terminate, and are scored whatever the reply."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Sequence

from gymnasium.utils.env_checker import check_env

from grpohub.api.agent_env import AgentEnv
from grpohub.isolation.calls import Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.tools.check.findings import Finding, Severity, example
from grpohub.tools.check.scripted import MAX_TURNS, ScriptRunner, always
from grpohub.types.episode import Episode
from grpohub.types.trajectory import SeededTask

REPLIES = {
    "empty-reply": ("", " \n"),
    "huge-reply": ("the answer is 12 and " * 5000,),
    "non-latin-reply": ("Ответ 答案は جواب \U0001f642",),
    "odd-number": ("nan", "-inf", "9" * 400, "\N{SUPERSCRIPT TWO}"),
}
_LOW_SCORE = (
    "Give a reply that cannot be read a low score. An unscored episode is left out of training, so "
    "a policy could escape its score that way."
)


def _first_failure(episodes: Iterable[Episode]) -> Episode | None:
    for episode in episodes:
        # An agent may raise on a reply. That is no fault, since the reply gets the lowest score.
        is_scored_agent = episode.stop == "error" and episode.reward is not None and episode.roles
        if episode.error is not None and not is_scored_agent:
            return episode
    return None


def check_episodes(episodes: Iterable[Episode]) -> Iterator[Finding]:
    """Report the first failure among episodes whose replies are ordinary."""
    if (episode := _first_failure(episodes)) is None:
        return
    if "no answer within" in str(episode.error):
        name = "hangs"
        fix = "End it sooner or, if it needs that long, set its time limit."
    elif str(episode.error).startswith("the environment's run"):
        name = "contract"
        fix = "Make the agent reach its services and the policy, and return a string or None."
    elif "the server mcp_servers" in str(episode.error):
        name = "contract"
        fix = "Make the MCP server start, and answer every call, with its entry in mcp_servers."
    elif episode.stop == "error":
        name = "contract"
        fix = (
            "reset must return (observation, info), and step (observation, reward, terminated, "
            "truncated, info) for any text, with a finite reward."
        )
    else:
        name = "reward-fails"
        fix = (
            f"Return a finite number, also for a scripted reply, which has no tokens. {_LOW_SCORE}"
        )
    yield Finding(name, f"An episode failed in {episode.error}", example(episode), fix)


def check_bounded(episode: Episode, max_turns: int) -> Iterator[Finding]:
    if max_turns > MAX_TURNS and episode.stop == "max_turns":
        message = f"An episode is still going after {MAX_TURNS:,} turns."
        fix = "Set max_turns to what a task needs, or return truncated from step."
        yield Finding("never-ends", message, example(episode), fix)


def check_replies(runner: ScriptRunner, tasks: Sequence[SeededTask]) -> Iterator[Finding]:
    for name, texts in REPLIES.items():
        by_script = runner.run(tasks[:1], *map(always, texts))
        if episode := _first_failure(episode for (episode,) in by_script):
            message = f"A reply makes its episode fail, in {episode.error}"
            severity: Severity = "warning" if name == "odd-number" else "fault"
            yield Finding(name, message, example(episode), _LOW_SCORE, severity)


def check_gymnasium(runner: ScriptRunner) -> Iterator[Finding]:
    """Run Gymnasium's checker, unless the environment is async or an agent, and so unsuited."""
    cls = type(runner.spec.env)
    config = runner.spec.env.config
    methods = inspect.getmembers(cls, inspect.iscoroutinefunction)
    if issubclass(cls, AgentEnv) or any(not name.startswith("_") for name, _ in methods):
        return

    def run() -> None:
        with cls(config) as env, warnings.catch_warnings(action="ignore"):
            env.action_space.seed(0)
            check_env(env, skip_render_check=True, skip_close_check=True)

    # The checker makes about 20 calls to the environment.
    caller = Caller(20 * runner.spec.settings.rollout.timeout)
    try:
        submit(caller.call(run)).result()
    except Fault as fault:
        # In a text environment, one bad reply may legitimately end the episode.
        if "truncates after 1 step" not in str(fault):
            yield Finding(
                "gymnasium",
                "It fails gymnasium.utils.env_checker.check_env.",
                str(fault)[:400],
                "Begin reset with super().reset(seed=seed, options=options), set all state there, "
                "and keep times out of info.",
            )
    finally:
        caller.release()
