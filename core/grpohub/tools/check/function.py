"""`gh.check`. Its imports are deferred so that `import grpohub` stays fast."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpohub.api.env import Env
from grpohub.app.functions import Model, Rewards, Rows

if TYPE_CHECKING:
    from grpohub.tools.check.findings import Verdict


def check(
    env: str | type[Env] | Rows | None = None,
    *,
    model: Model | None = None,
    seed: int | None = None,
    config: str | Path | None = None,
    rewards: Rewards = (),
    settings: Mapping[str, Any] | None = None,
) -> Verdict:
    """What `grpohub check` does, for a test: any fault raises `AssertionError`."""
    __tracebackhide__ = True  # This hides the frame from pytest's tracebacks.
    from grpohub.app.arguments import python_request
    from grpohub.config.resolve import resolve_one
    from grpohub.model.given_models import saved_for_call
    from grpohub.tools.check.running import run_check

    request = python_request(env, config, rewards, settings, model, seed=seed)
    with saved_for_call(request) as request:
        run_config = resolve_one(request)
        verdict = run_check(run_config, None if model is None else run_config.settings.model)
    if verdict.faults:
        raise AssertionError(
            "\n".join([f"{run_config.label} fails the check.", *map(str, verdict.faults)])
        )
    return verdict
