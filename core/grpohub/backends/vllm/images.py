"""Sampling from a prompt with pictures, which only vLLM's route for token ids can take.

That route has two forms, and both must leave the server with exactly the trainer's ids.

- With image files, the server expands one marker for each picture, and says what ids it got. The
  request is small, and the server processes each picture once.
- With the processor's tensors, the ids stay as they are, and the request says where each picture
  is. It is many times as large, so it is sent only if the first form gave other ids. That happens
  when the model has sampled a marker in an earlier turn, which the server takes for a picture's.
"""

import logging
import weakref
from typing import Any

from grpohub.backends.vllm.connection import Connection, ServerError
from grpohub.backends.vllm.flags import ServerRequirements
from grpohub.errors import RunError
from grpohub.model.vision.processor import ImageProcessor
from grpohub.types.images import Image
from grpohub.types.model_input import ImageSpan, ModelInput

log = logging.getLogger(__name__)

GENERATE = "/inference/v1/generate"
RENDER = "/v1/chat/completions/render"
_REFUSALS = (400, 403, 422)


def with_markers(prompt: ModelInput, processor: ImageProcessor, tokenizer: Any) -> list[int]:
    """The ids as a chat template gives them, with one marker in place of each picture's tokens."""
    ids = list(prompt.ids)
    for span in reversed(prompt.images):
        text = processor.tokenize(span.image).text
        alone = tokenizer.encode(text, add_special_tokens=False)
        first = span.start - processor.span_in(alone).start
        place = slice(first, first + len(alone))
        # The line breaks around Gemma's pictures share their tokens with those of the text.
        found = tokenizer.decode(ids[place], clean_up_tokenization_spaces=False)
        marked = found.replace(text, processor.marker)
        ids[place] = tokenizer.encode(marked, add_special_tokens=False)
    return ids


class ImageRequests:
    """Sends one server its requests with pictures."""

    def __init__(
        self,
        connection: Connection,
        requirements: ServerRequirements,
        processor: ImageProcessor,
        tokenizer: Any,
        masks_wrongly: bool,
    ) -> None:
        """With `masks_wrongly`, the server would attend causally where the model does not."""
        self._connection = connection
        self._requirements = requirements
        self._processor = processor
        self._tokenizer = tokenizer
        self._masks_wrongly = masks_wrongly
        self._uris: weakref.WeakKeyDictionary[Image, str] = weakref.WeakKeyDictionary()
        self._has_sent_tensors = False

    async def generate(self, prompt: ModelInput, **body: Any) -> dict[str, Any]:
        """The answer's only choice. `body` has the request's fields besides the prompt."""
        if self._masks_wrongly:
            raise RunError(
                f"vLLM at {self._connection.name} runs on a CPU, where it cannot attend in both "
                "directions within a picture as this model does. Serve it on a GPU, or set "
                "sampling.backend = local."
            )
        try:
            answer = await self._with_files(prompt, body) or await self._with_tensors(prompt, body)
        except ServerError as failure:
            if failure.status not in _REFUSALS:
                raise
            raise self._unsuitable(str(failure)) from failure
        return answer["choices"][0]

    async def _with_files(self, prompt: ModelInput, body: dict[str, Any]) -> Any:
        """The answer, or None if the server did not sample from the prompt's own ids."""
        files = [{"type": "image_url", "url": self._uri(span.image)} for span in prompt.images]
        try:
            answer = await self._connection.post(
                GENERATE,
                token_ids=with_markers(prompt, self._processor, self._tokenizer),
                content_parts=files,
                return_token_ids=True,
                **body,
            )
        except ServerError as failure:
            # The server may limit the number of files, or expand them beyond its context.
            if failure.status != 400:
                raise
            return None
        return answer if answer["prompt_token_ids"] == prompt.ids else None

    async def _with_tensors(self, prompt: ModelInput, body: dict[str, Any]) -> Any:
        fields = ("mm_hashes", "kwargs_data", "mm_placeholders")
        items = [await self._render(prompt, span, body["model"]) for span in prompt.images]
        features = {field: {"image": [item[field] for item in items]} for field in fields}
        if not self._has_sent_tensors:
            self._has_sent_tensors = True
            log.info(
                "vLLM at %s did not expand a prompt's pictures as the trainer does, so such "
                "prompts are sent again with tensors.",
                self._connection.name,
            )
        return await self._connection.post(
            GENERATE, token_ids=prompt.ids, features=features, **body
        )

    async def _render(self, prompt: ModelInput, span: ImageSpan, model: str) -> dict[str, Any]:
        """Have the server process one picture, and return its entries in a request's `features`."""
        part = {"type": "image_url", "image_url": {"url": self._uri(span.image)}}
        messages = [{"role": "user", "content": [part]}]
        rendered = await self._connection.post(RENDER, model=model, messages=messages)
        ids = prompt.ids[span.start : span.end]
        own_ids = rendered["token_ids"][self._processor.span_in(rendered["token_ids"])]
        # A wrong count of placeholders would crash the server's engine.
        if own_ids != ids:
            raise self._unsuitable(
                f"its processor turns one of {span.image.width} x {span.image.height} pixels into "
                f"other tokens ({len(own_ids)}) than the trainer's ({len(ids)})"
            )
        features = rendered["features"]
        is_embed = [token == self._processor.placeholder_id for token in ids]
        if not all(is_embed) and "is_embed" not in features["mm_placeholders"]["image"][0]:
            raise RunError(
                f"vLLM at {self._connection.name} did not expand a prompt's pictures as the "
                "trainer does, and cannot be told where this model's are. Use vLLM 0.35 or later."
            )
        return {
            "mm_hashes": features["mm_hashes"]["image"][0],
            "kwargs_data": features["kwargs_data"]["image"][0],
            "mm_placeholders": {"offset": span.start, "length": len(ids), "is_embed": is_embed},
        }

    def _uri(self, image: Image) -> str:
        if image not in self._uris:
            self._uris[image] = image.to_data_uri()
        return self._uris[image]

    def _unsuitable(self, cause: str) -> RunError:
        problem = f"vLLM at {self._connection.name} cannot take a picture: {cause}"
        return RunError(self._requirements.with_command(problem))
