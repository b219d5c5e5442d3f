"""An environment that the plugin can reach only through Harbor's interface, as it does Docker."""

from harbor.environments.base import BaseEnvironment

from grpohub_harbor.workspace import WorkspaceEnvironment

_MEMBERS = {name: value for name, value in vars(WorkspaceEnvironment).items() if "abc" not in name}
Container = type("Container", (BaseEnvironment,), _MEMBERS)
