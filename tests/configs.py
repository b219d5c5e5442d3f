"""Resolving settings without starting a run."""

from grpohub.app.arguments import python_request
from grpohub.config.resolve import resolve


def config_of(env, **arguments):
    """The `RunConfig` for the arguments of `gh.train`."""
    return resolve(python_request(env, **arguments))


def spec_of(env, **arguments):
    (spec,) = config_of(env, **arguments).envs
    return spec
