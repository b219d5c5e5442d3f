"""Everything that a run needs, built so that mistakes show before the model loads."""

from collections.abc import Callable, Mapping
from typing import Any

from grpohub.api.parts import LossBatch
from grpohub.policy.source import Source
from grpohub.rollout.calls import submit
from grpohub.rollout.game import Game
from grpohub.rollout.seat import Seat
from grpohub.rollout.tasks import TaskOrder, warn_of_overlap
from grpohub.settings.plan import Plan
from grpohub.training.parts import build_arena, held_out_draws
from grpohub.training.sources import lora_settings

TOKEN_BUDGET = {"cpu": 768}
TOKEN_BUDGET_ON_GPU = 8192


class Setup:
    """The stages of one run, joined. `settings` has every value filled in."""

    def __init__(
        self,
        plan: Plan,
        source: Source,
        order: TaskOrder,
        loss: Callable[[LossBatch], Any],
        temperature: float,
        filled: Mapping[str, Any],
    ) -> None:
        self.label = plan.label
        self.held_out = held_out_draws(plan) if plan.settings.eval.every else []
        warn_of_overlap(order.split, self.held_out)
        filled = {"lora": lora_settings(plan, source), **filled}
        settings = plan.settings.model_copy(update=filled)
        self.arena = build_arena(plan)

        # These take seconds to import, which a mistake above should not have to wait for.
        from grpohub.learning.learner import Learner
        from grpohub.learning.optimizer import Optimizer
        from grpohub.training.actor import Actor

        self.actor = Actor(settings, source)
        self.player = self.actor.player(settings.sampling.temperature)
        self.eval_player = self.actor.player(settings.eval.temperature or 0.0)
        network, tree = self.actor.policy.network, settings.learner.prefix_tree
        budget = settings.learner.token_budget or TOKEN_BUDGET.get(
            network.placement.device.type, TOKEN_BUDGET_ON_GPU
        )
        self.learner = Learner(network, loss, temperature, budget, tree)
        self.optimizer = Optimizer(
            self.actor.policy.trainable.values(), **settings.optimizer.model_dump(exclude={"name"})
        )
        filled = {
            "learner": settings.learner.model_copy(update={"token_budget": budget}),
            "rollout": settings.rollout.model_copy(update={"max_context": self.actor.max_context}),
        }
        self.settings = settings.model_copy(update=filled)
        self._try_the_template(Game(self.arena.rules, order.draw(0), 0))

    def _try_the_template(self, game: Game) -> None:
        """A template that refuses the first prompt must do so before the run's folder is made."""

        async def start_and_close() -> None:
            await game.start()
            await game.close()

        submit(start_and_close()).result()
        if game.stop is None:
            Seat(self.actor.chat, game.tools).prompt(game.messages)
