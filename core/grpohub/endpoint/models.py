"""The list of models. OpenAI's and Anthropic's SDKs share its paths, so it has both's fields."""

from grpohub.api.agent_env import MODEL_NAME
from grpohub.endpoint.wire_api import JsonBody, Route, Session, WireApi, openai_error_body

_OPENAI_FIELDS = {"object": "model", "created": 0, "owned_by": "grpohub"}
_ANTHROPIC_FIELDS = {
    "type": "model",
    "created_at": "1970-01-01T00:00:00Z",
    "display_name": MODEL_NAME,
    "lifecycle": "active",
}
_MODEL = {"id": MODEL_NAME, **_OPENAI_FIELDS, **_ANTHROPIC_FIELDS}


async def _list_models(body: bytes, session: Session) -> JsonBody:
    page = {"has_more": False, "first_id": MODEL_NAME, "last_id": MODEL_NAME}
    return {"object": "list", "data": [_MODEL], **page}


async def _retrieve_model(body: bytes, session: Session) -> JsonBody:
    """Every name is an alias of the policy, as it is in a request for a reply."""
    return _MODEL


MODELS = WireApi(
    [
        Route("GET", "/v1/models", _list_models),
        Route("GET", "/v1/models/{id:path}", _retrieve_model),
    ],
    openai_error_body,
)
