"""Everything that a run needs, built so that mistakes show before the model loads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from grpohub.api.errors import UsageError
from grpohub.policy.source import Source
from grpohub.rollout.calls import submit
from grpohub.rollout.game import Game
from grpohub.rollout.seat import Seat
from grpohub.settings.layers import Layer
from grpohub.settings.mix import Mix
from grpohub.training.curriculum import Course, Curriculum
from grpohub.training.interrupts import Interrupts
from grpohub.training.measures import Evaluation, Metrics, blend, summarise
from grpohub.training.sources import lora_settings

if TYPE_CHECKING:
    from grpohub.learning.reader import Reader
    from grpohub.policy.network import Network

TOKEN_BUDGET = {"cpu": 768}
TOKEN_BUDGET_ON_GPU = 8192


class Setup:
    """The stages of one run, joined. `settings` has every run-wide value filled in."""

    def __init__(
        self, mix: Mix, curriculum: Curriculum, source: Source, filled: Mapping[str, Any]
    ) -> None:
        self._mix, self.curriculum, self.interrupts = mix, curriculum, Interrupts()
        self.changed = False
        """Whether an update has begun that no checkpoint could yet describe."""
        self._filled = {"lora": lora_settings(mix.plans[0], source), **filled}
        settings = mix.settings.model_copy(update=self._filled)

        # These take seconds to import, which a mistake above should not have to wait for.
        from grpohub.learning.optimizer import Optimizer
        from grpohub.training.actor import Actor

        self.actor = Actor(settings, source)
        policy, muon = self.actor.policy, settings.optimizer.name == "muon"
        if muon and not policy.matrices:
            raise UsageError(
                "Muon would train nothing: it takes matrices other than the embeddings and the "
                "head, and none of those trains. Use optimizer.name = adamw, or other lora.targets."
            )
        self.optimizer = Optimizer(
            policy.trainable.values(),
            policy.matrices if muon else (),
            **settings.optimizer.model_dump(exclude={"name"}),
        )
        self._budget = settings.learner.token_budget or TOKEN_BUDGET.get(
            policy.network.placement.device.type, TOKEN_BUDGET_ON_GPU
        )
        self._filled["learner"] = settings.learner.model_copy(update={"token_budget": self._budget})
        self.settings = settings.model_copy(update=self._filled)
        self._eval_players = {
            course: self.actor.player(course.plan.settings, settings.eval.temperature or 0.0)
            for course in curriculum.courses
        }
        for course in curriculum.courses:
            self._try_the_template(course)

    def config(self, own: Mapping[str, Mapping[str, Any]]) -> Layer:
        """Every setting, resolved. `own` has more values for some environments, by label."""
        filled = {}
        for plan in self._mix.plans:
            context = {"max_context": self.actor.max_context(plan.settings)}
            rollout = plan.settings.rollout.model_copy(update=context)
            filled[plan.label] = {"rollout": rollout, **self._filled, **own.get(plan.label, {})}
        return self._mix.joined(filled)

    @property
    def labelled(self) -> bool:
        return self._mix.labelled

    def reader(self, network: "Network", temperature: float) -> "Reader":
        from grpohub.learning.reader import Reader

        return Reader(network, temperature, self._budget, self.settings.learner.prefix_tree)

    def update(self, step: int) -> Metrics:
        """Apply the gradient that is on the weights."""
        self.interrupts.hold()
        self.changed = True
        done, policy = (step - 1) / self.settings.steps, self.actor.policy
        metrics = {"lr": self.optimizer.lr(done), "grad_norm": self.optimizer.step(done)}
        if policy.version != self.optimizer.updates:
            policy.version = self.optimizer.updates
            self.actor.remember()
        return metrics

    def evaluate(self) -> Evaluation:
        """Of the newest weights, whatever the lag."""
        self.actor.hand_over(lagged=False)
        draws = self.settings.eval.draws
        envs = {
            course.label: summarise(course.arena.play(course.held_out, draws, player))
            for course, player in self._eval_players.items()
        }
        # What it left in the cache would change how the next step rounds.
        self.actor.sampler.release()
        self.actor.hand_over()
        return blend(envs, self._mix.weights) if self.labelled else envs.popitem()[1]

    def _try_the_template(self, course: Course) -> None:
        """A template that refuses the first prompt must do so before the run's folder is made."""
        game = Game(course.arena.rules, course.order.draw(0), 0)

        async def start_and_close() -> None:
            await game.start()
            await game.close()

        submit(start_and_close()).result()
        if game.stop is None:
            Seat(self.actor.chat, game.tools).prompt(game.messages)
