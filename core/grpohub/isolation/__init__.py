"""Running code that cannot be trusted to end or to behave.

There are four ways, from the weakest to the strongest:

- `calls.py` calls a plugin in the trainer's process, under the limit of `call_limit.py`. If that
  limit cannot end the call, `watchdog.py` ends the run.
- `workers.py` is `gh.isolated`, which calls a plugin in worker processes that can be killed.
- `python_session.py` is `gh.PythonSession`, which runs a model's code in a restricted interpreter.
- `sandbox/` is `gh.Sandbox` and `gh.Workspace`, which run a model's code and commands in a jail.

Workers and the sandbox share the limit of `time_limit.py`.
"""
