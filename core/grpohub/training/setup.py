"""Everything that a run needs, built so that mistakes show before the model loads."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from grpohub.policy.source import Source
from grpohub.rollout.calls import submit
from grpohub.rollout.game import Game
from grpohub.rollout.seat import Seat
from grpohub.settings.layers import Layer
from grpohub.settings.mix import Mix
from grpohub.settings.schema import Settings
from grpohub.training.backends import check_backend
from grpohub.training.curriculum import Course, Curriculum
from grpohub.training.evaluating import play_held_out
from grpohub.training.interrupts import Interrupts
from grpohub.training.measures import Evaluation, Metrics
from grpohub.training.sources import lora_settings
from grpohub.training.team import Team

if TYPE_CHECKING:
    from grpohub.learning.trainee import Regimen

log = logging.getLogger(__name__)

TOKEN_BUDGET_ON_CPU, TOKEN_BUDGET_ON_GPU = 1280, 8192


class Setup:
    """The stages of one run, joined. `settings` has every run-wide value filled in."""

    def __init__(
        self,
        mix: Mix,
        curriculum: Curriculum,
        source: Source,
        filled: Mapping[str, Any],
        team: Team | None,
        stack: ExitStack,
    ) -> None:
        self._mix, self.curriculum, self.interrupts = mix, curriculum, Interrupts()
        self._team, self.stack = team, stack
        """Unwinds when the run ends, however it does."""
        self.changed = False
        """Whether an update has begun that no checkpoint could yet describe."""
        self._filled = {"lora": lora_settings(mix.plans[0], source), **filled}
        settings = mix.settings.model_copy(update=self._filled)
        check_backend(settings, source)

        # These take seconds to import, which a mistake above should not have to wait for.
        from grpohub.learning.trainee import Trainee
        from grpohub.training.actor import Actor
        from grpohub.training.policies import policy_loader

        load, sampling = policy_loader(settings, source), settings.sampling
        # Under FSDP, rank 0 also keeps this unsharded copy for checkpoints and weight sync.
        policy = load()
        if team is None or sampling.backend == "local":
            policy.place()
        budget = settings.learner.token_budget or (
            TOKEN_BUDGET_ON_CPU if policy.placement.device.type == "cpu" else TOKEN_BUDGET_ON_GPU
        )
        self._filled["learner"] = settings.learner.model_copy(update={"token_budget": budget})
        self.settings = settings.model_copy(update=self._filled)
        regimen = _regimen(self.settings)
        self.trainee = (
            team.trainee(load, regimen, policy, self.interrupts.deferred)
            if team
            else Trainee(policy, regimen)
        )
        each, lag = [plan.settings for plan in mix.plans], 0 if sampling.overlap else sampling.lag
        self.actor = Actor(policy, each, self.trainee.plain_logprobs, lag)
        stack.callback(self.actor.close)
        for course in curriculum.courses:
            self._try_the_template(course)

    def config(self, own: Mapping[str, Mapping[str, Any]]) -> Layer:
        """Every setting, resolved. `own` has more values for some environments, by label."""
        filled = {}
        for plan in self._mix.plans:
            context = {"max_context": self.actor.max_context(plan.settings)}
            rollout = plan.settings.rollout.model_copy(update=context)
            sampling = plan.settings.sampling.model_copy(update={"max_rows": self.actor.max_rows})
            tables = {"rollout": rollout, "sampling": sampling}
            filled[plan.label] = {**tables, **self._filled, **own.get(plan.label, {})}
        return self._mix.joined(filled)

    @property
    def labelled(self) -> bool:
        return self._mix.labelled

    @property
    def hardware(self) -> dict[str, str | int]:
        ranks = self._team.rank.count if self._team else 1
        return self.actor.policy.placement.describe() | {"ranks": ranks}

    def log_fast_paths(self) -> None:
        for line in self.actor.describe_sampler():
            log.info("%s", line)
        log.info("Learner fast paths: %s.", ", ".join(self.trainee.fast_paths()) or "none")

    def update(self, step: int) -> Metrics:
        """Apply the gradient that is on the weights."""
        self.interrupts.hold()
        self.changed, policy = True, self.actor.policy
        metrics, updates = self.trainee.step((step - 1) / self.settings.steps)
        if policy.version != updates:
            policy.version = updates
            self.actor.remember()
        return metrics

    def evaluate(self) -> Evaluation:
        """Of the newest weights, whatever the lag."""
        actor, temperature = self.actor, self.settings.eval.temperature or 0.0
        actor.hand_over(lagged=False)
        tables = [
            (course.arena, course.held_out, actor.player(course.plan.settings, temperature))
            for course in self.curriculum.courses
        ]
        evaluation = play_held_out(self._mix, tables)
        actor.rest()  # what it left in the cache would change how the next step rounds
        actor.hand_over()
        return evaluation

    def _try_the_template(self, course: Course) -> None:
        """A template that refuses the first prompt must do so before the run's folder is made."""
        game = Game(course.arena.rules, course.order.draw(0), 0)

        async def start_and_close() -> None:
            await game.start()
            await game.close()

        submit(start_and_close()).result()
        if game.stop is None:
            Seat(self.actor.chat, game.tools).prompt(game.messages)


def _regimen(settings: Settings) -> "Regimen":
    from grpohub.learning.trainee import Regimen

    options = settings.optimizer.model_dump()
    return Regimen(options, options.pop("name") == "muon", **settings.learner.model_dump())
