import subprocess
import sys

REFUSALS = """
import sys

from grpohub.backends.build import resolve_backend
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.types.model_source import Source

for values, source in [
    ({"backend": "tinker", "lora": {"rank": 0}}, Source("model")),
    ({"sampling": {"backend": "vllm"}, "vllm": {"command": "no-such-program"}}, Source("model")),
    ({"lora": {"rank": 0}}, Source("model", quantization="nf4")),
]:
    try:
        resolve_backend(Settings.model_validate(values), source, trains=True)
    except UsageError as error:
        print(error)
print("torch" in sys.modules)
"""


def test_each_backend_refuses_its_mistakes_before_torch_is_imported():
    output = subprocess.check_output([sys.executable, "-c", REFUSALS], text=True)
    tinker, vllm, local, has_torch = output.splitlines()
    assert "only a LoRA adapter can be trained" in tinker
    assert "there is no program 'no-such-program'" in vllm
    assert "nf4 needs an adapter" in local
    assert has_torch == "False"
