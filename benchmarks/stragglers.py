"""How long quick episodes take while one episode in 8 waits in each of its tool calls."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import grpohub as gh
import workloads
from compare import MODEL

EPISODES = 16
SLOW_EVERY = 8


def quick_episode_seconds(model: str, wait: float, lockstep: bool) -> float:
    """The median time from `reset` to `close` of the episodes that do not wait themselves."""
    numbers = itertools.count()
    seconds = []

    class Lookups(gh.ToolEnv):
        max_turns = 4

        def tasks(self, split: str) -> Sequence[gh.Task]:
            return [gh.Task(str(n), workloads.words(10, str(n))) for n in range(EPISODES // 8)]

        def reset(self, **arguments: Any) -> Any:
            self.is_slow = next(numbers) % SLOW_EVERY == 0
            self.began = time.perf_counter()
            return super().reset(**arguments)

        @gh.tool
        def look_up(self) -> str:
            """Look something up."""
            time.sleep(wait if self.is_slow else 0)
            return "Nothing."

        def step(self, action: str) -> Any:
            # Whatever the model says counts as a call, so that every episode has all its turns.
            return super().step(self.write_call("look_up"))

        def close(self) -> None:
            if hasattr(self, "began") and not self.is_slow:
                seconds.append(time.perf_counter() - self.began)

    settings = {"eval.draws": 8, "sampling.max_tokens": 4, "rollout.lockstep": lockstep}
    gh.evaluate(Lookups, model=model, settings=settings)
    return statistics.median(seconds)


def main(
    wait: Annotated[float, typer.Option(help="Seconds in each slow tool call.")] = 2.0,
    model: Annotated[str, typer.Option()] = MODEL,
) -> None:
    """Print the quick episodes' time without and with slow ones, in and outside lockstep."""
    # The first evaluation only warms up.
    quick_episode_seconds(model, 0.0, lockstep=False)
    for lockstep in (False, True):
        alone = quick_episode_seconds(model, 0.0, lockstep)
        beside = quick_episode_seconds(model, wait, lockstep)
        print(
            f"rollout.lockstep = {str(lockstep).lower()}: {alone:.1f} s alone, {beside:.1f} s "
            f"beside slow episodes: {beside / alone:.2f}x"
        )


if __name__ == "__main__":
    typer.run(main)
