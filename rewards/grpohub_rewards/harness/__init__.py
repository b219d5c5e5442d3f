"""Runs a task's assertions against a reply's code, inside the sandbox.

The reply's code runs in a child process (`solution`), which is forked before the tests are read.
The tests (`runner`) call it over pipes, and only plain data comes back (`messages`), so every
comparison is made by the tests' own process. The sandbox lets no process read or trace another.

The system's Python runs these modules as text, so they use only the standard library.
"""

from pathlib import Path

_MODULES = ("messages", "solution", "runner")
_SCRIPT = """
import sys
for name, source in {sources!r}.items():
    module = sys.modules[name] = type(sys)(name)
    exec(source, vars(module))
module.main()
"""


def harness_script() -> str:
    """One script that holds the three modules, since the sandbox cannot read this package."""
    folder = Path(__file__).parent
    sources = {
        f"{__name__}.{module}": (folder / f"{module}.py").read_text(encoding="utf-8")
        for module in _MODULES
    }
    return _SCRIPT.format(sources=sources)
