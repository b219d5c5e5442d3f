"""The short way to register, `[project.entry-points."grpohub.envs"]`, as a pluggy plugin."""

from collections.abc import Iterable
from importlib.metadata import EntryPoint

from grpohub.registry.hookspecs import hookimpl


class ShortForm:
    """Offers one distribution's `grpohub.<kind>` entry points through the hooks."""

    def __init__(self, entry_points: Iterable[EntryPoint]) -> None:
        self._entry_points = list(entry_points)

    def _targets(self, kind: str) -> dict[str, str]:
        return {p.name: p.value for p in self._entry_points if p.group == f"grpohub.{kind}"}

    @hookimpl
    def grpohub_envs(self) -> dict[str, str]:
        return self._targets("envs")

    @hookimpl
    def grpohub_rewards(self) -> dict[str, str]:
        return self._targets("rewards")

    @hookimpl
    def grpohub_advantages(self) -> dict[str, str]:
        return self._targets("advantages")

    @hookimpl
    def grpohub_losses(self) -> dict[str, str]:
        return self._targets("losses")

    @hookimpl
    def grpohub_models(self) -> dict[str, str]:
        return self._targets("models")

    @hookimpl
    def grpohub_trackers(self) -> dict[str, str]:
        return self._targets("trackers")
