"""The config of a verifiers 0.4 environment, with local defaults in place of the hosted ones."""

import copy
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import pydantic
import uv
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig
from verifiers.v1.runtimes import RuntimeConfig, runtime_is_local
from verifiers.v1.utils.loaders import default_harness_id, resolve_env_config, taskset_class

import grpohub as gh
from grpohub_verifiers.adapter import is_on_this_machine, remote_error
from grpohub_verifiers.relay import relay

_RUNTIME_CONFIGS = get_args(get_args(RuntimeConfig)[0])


def prepare_process() -> None:
    """This has to run before an environment is imported, which builds its default configs."""
    # A judge that a task builds in its own code is in no config, and defaults to this address.
    if not os.environ.get("PRIME_INFERENCE_URL"):
        os.environ["PRIME_INFERENCE_URL"] = relay().no_judge_url
    # A virtual environment that is not activated has its uv off the PATH.
    if not shutil.which("uv"):
        folder = Path(uv.find_uv_bin()).parent
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{folder}"


def local_config(env_id: str, options: Mapping[str, Any]) -> Any:
    """Agents get the `subprocess` runtime for a hosted one, and the `null` harness for `bash`."""
    _check_installed(env_id)
    values = copy.deepcopy(dict(options))
    values["taskset"] = {**values.get("taskset", {}), "id": env_id}
    has_own_harness = default_harness_id(env_id) == env_id
    for name, agent in agent_config_fields(_resolve(values, "env.options")).items():
        agent_values = values.setdefault(name, {})
        if not runtime_is_local(agent.runtime):
            agent_values.setdefault("runtime", {"type": "subprocess"})
        if agent.harness is None and not has_own_harness:
            agent_values["harness"] = {"id": "null"}
    return _resolve(values, "env.options")


def eval_taskset_config(env_id: str, options: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    taskset = {**options.get("taskset", {}), **changes, "id": env_id}
    return _resolve({**options, "taskset": taskset}, "env.eval_taskset").taskset


def check_endpoints(config: Any, setting: str, allow_remote: bool) -> None:
    """Refuse a judge with no endpoint, and anything remote that the user has not accepted."""
    for key, value in _walk(config, setting):
        if isinstance(value, BaseClientConfig) and value.base_url == relay().no_judge_url:
            raise gh.UsageError(
                f"{key} names no endpoint, and verifiers' hosted default is not used. "
                "Give it the `base_url` of an OpenAI-compatible server, and its `model`."
            )
        if allow_remote:
            continue
        if isinstance(value, BaseClientConfig) and not is_on_this_machine(value.base_url):
            raise remote_error(f"{key} is a remote endpoint", "Give it a local `base_url`")
        if isinstance(value, _RUNTIME_CONFIGS) and not runtime_is_local(value):
            raise remote_error(f"{key} is a hosted runtime", f"Add --set {key}.type=docker")


def _check_installed(env_id: str) -> None:
    try:
        taskset_class(env_id)
    except ModuleNotFoundError as error:
        raise gh.UsageError(
            f"verifiers:{env_id} cannot be imported: {error.__cause__ or error}. Install the "
            "environment's package. If it is written for `load_environment`, also install "
            "verifiers==0.3.1."
        ) from error
    except (AttributeError, ImportError, TypeError) as error:
        raise gh.UsageError(
            f"verifiers:{env_id} is not a taskset of verifiers 0.4: {error} "
            "If it is written for `load_environment`, install verifiers==0.3.1."
        ) from error


def _resolve(values: Mapping[str, Any], setting: str) -> Any:
    try:
        # verifiers' validators change the dicts that they get.
        return resolve_env_config(copy.deepcopy(values))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise gh.UsageError(
            f"setting {setting!r}: verifiers refuses {place!r}: {problem['msg']}. "
            "The keys are those of the environment's config class."
        ) from error


def _walk(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, value
    if isinstance(value, pydantic.BaseModel | dict):
        for name, child in dict(value).items():
            yield from _walk(child, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _walk(child, f"{key}[{index}]")
