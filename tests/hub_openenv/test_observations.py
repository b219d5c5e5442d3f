"""What the model sees of a server's observations."""

import base64
import io

import PIL.Image
import pytest

pytestmark = pytest.mark.own_venv


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_an_echo_that_only_starts_as_a_picture_does_is_text(kind):
    from grpohub_openenv.observations import show_mcp_result

    file = io.BytesIO()
    PIL.Image.new("RGB", (40, 30), "red").save(file, kind)
    whole = base64.b64encode(file.getvalue()).decode()
    assert show_mcp_result({"result": whole}, ()) == ("[picture 1]", [file.getvalue()])
    assert show_mcp_result({"result": whole[:80]}, ()) == (whole[:80], [])
