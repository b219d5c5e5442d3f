"""A judge that is a transformers model in this process."""

import copy
import functools
import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

import grpohub as gh
from grpohub_rewards.judges.pictures import pixels_of
from grpohub_rewards.judges.verdicts import (
    DIGITS,
    JudgeFailed,
    OffTopic,
    Picture,
    Prompt,
    Rejected,
    Scores,
    TextOnly,
    TooLong,
    VerdictProbs,
    from_top_tokens,
)

TOP_K = 100
MAX_BLANKS = 3
TOKENS_FOR_A_SCORE = 6


class LocalJudge:
    """Reads the verdict from the probabilities of the first token that is not white space."""

    concurrency = 1

    def __init__(self, name: str, multimodal: bool, device: str) -> None:
        """`multimodal` says that every prompt has pictures. Without it, some may."""
        self._name = name
        self._lock = threading.Lock()
        transformers.logging.disable_progress_bar()
        try:
            # An adapter's folder, such as a LoRA run's checkpoint, names its base model.
            adapter = _adapter_config(name)
            base = adapter.get("base_model_name_or_path", name)
            options = {"revision": adapter.get("revision"), "trust_remote_code": False}
            config = type(transformers.AutoConfig.from_pretrained(base, **options))
            self._sees = multimodal or config in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            has_text_model = config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            self._needs_processor = multimodal or (self._sees and not has_text_model)
            torch_device = _device(device)
            has_bf16 = torch_device.type == "cuda" and torch.cuda.is_bf16_supported(
                including_emulation=False
            )
            dtype = torch.bfloat16 if has_bf16 else torch.float32
            auto: Any = transformers.AutoModelForCausalLM
            if self._sees:
                auto = transformers.AutoModelForImageTextToText
            self._model = auto.from_pretrained(base, dtype=dtype, **options)
            if adapter:
                import peft

                self._model = peft.PeftModel.from_pretrained(self._model, name).get_base_model()
            self._model.to(torch_device).eval()
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            templated = self._processor if self._needs_processor else self._tokenizer
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            kind = (
                "a model that takes images and text"
                if multimodal
                else "a causal or vision-language model"
            )
            raise gh.UsageError(
                f"the judge {name!r} could not be loaded: {cause[:300]}\nIts `model` is {kind}, "
                "on the Hugging Face hub or in a folder; for a server's model, set `url` too."
            ) from error
        if not getattr(templated, "chat_template", None):
            raise gh.UsageError(
                f"the judge {name!r} has no chat template; choose an instruct model."
            )
        self._tokenizer = getattr(templated, "tokenizer", templated)
        added = [token for token in self._tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._control = re.compile("|".join(map(re.escape, added)) or r"(?!)")
        self._pictures: list[Picture] = []
        self._features: Any = None
        if encode := getattr(self._model.base_model, "get_image_features", None):
            self._model.base_model.get_image_features = functools.partial(self._encoded, encode)

    @functools.cached_property
    def _processor(self) -> Any:
        """It may need packages that a judge of text can do without."""
        processor = transformers.AutoProcessor.from_pretrained(self._name, trust_remote_code=False)
        images = getattr(processor, "image_processor", None)
        if images is not None and hasattr(images, "do_image_splitting"):
            images.do_image_splitting = False  # tiles multiply the cost, and add nothing here
        return processor

    def _check_sees(self) -> None:
        if not self._sees:
            raise TextOnly(
                f"the judge {self._name!r} reads only text. Give it a vision-language `model`."
            )
        try:
            _ = self._processor
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise TextOnly(f"the judge's processor could not be loaded: {cause}") from error

    def _encoded(self, encode: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Image features, cached across questions because encoding takes most of a call."""
        if self._features is None:
            self._features = encode(*arguments, **options)
        return copy.deepcopy(self._features)

    def check(self, verdicts: Sequence[str]) -> None:
        for verdict in verdicts:
            spellings = (self._tokenizer.tokenize(space + verdict) for space in ("", " "))
            if not any(self._is_whole(tokens, verdict) for tokens in spellings):
                raise gh.UsageError(
                    f"the verdict {verdict!r} is not one token for the judge {self._name!r}; "
                    "choose a shorter word or a digit."
                )

    def _is_whole(self, tokens: list[str], verdict: str) -> bool:
        return self._tokenizer.convert_tokens_to_string(tokens[-1:]).strip() == verdict

    def ask(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs:
        with self._reading(prompt):
            return _probs(self._first_word(self._inputs(prompt)), verdicts)

    def score(self, prompt: Prompt, names: Sequence[str]) -> Scores:
        """The answer is written for the judge, all but its digits. A score is a digit's mean."""
        form = ", ".join(f"{name}=N" for name in names)
        request = f'Answer only "{form}", where each N is a digit from 0 (worst) to 9 (best).'
        prompt = (*prompt[:-1], f"{prompt[-1]}\n{request}")
        scores = {}
        with self._reading(prompt):
            _, cache = self._next_tokens(self._inputs(prompt, TOKENS_FOR_A_SCORE * len(names)))
            if not cache:
                raise ValueError("a model without a cache cannot score a group")
            written = ""
            for name in names:
                # Some models continue a cache only by one token at a time.
                for token in self._tokenizer.encode(f"{written}{name}=", add_special_tokens=False):
                    ids = torch.tensor([[token]], device=self._model.device)
                    top, cache = self._next_tokens({"input_ids": ids, **cache})
                probs = _probs(self._as_text(top), DIGITS)
                scores[name] = sum(int(digit) * p for digit, p in probs.items()) / 9
                written = f"{max(probs, key=probs.__getitem__)}, "
        return scores

    @contextmanager
    def _reading(self, prompt: Prompt) -> Iterator[None]:
        with self._lock:
            if pictures := [part for part in prompt if isinstance(part, Picture)]:
                self._check_sees()
            if pictures != self._pictures:
                self._pictures = pictures
                self._features = None
            try:
                yield
            except Rejected:
                raise
            except Exception as error:
                raise JudgeFailed(f"{type(error).__name__}: {error}") from error

    def _inputs(self, prompt: Prompt, answer_tokens: int = MAX_BLANKS) -> Any:
        parts = [
            {"type": "image", "image": pixels_of(part)}
            if isinstance(part, Picture)
            else {"type": "text", "text": self._escape_controls(part)}
            for part in prompt
        ]
        in_parts = self._needs_processor or any(isinstance(part, Picture) for part in prompt)
        content = parts if in_parts else self._escape_controls("".join(map(str, prompt)))
        inputs = (self._processor if in_parts else self._tokenizer).apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **self._thinking_off(in_parts),
        )
        context_length = getattr(
            self._model.config.get_text_config(), "max_position_embeddings", None
        )
        if context_length and inputs["input_ids"].shape[1] + answer_tokens >= context_length:
            raise TooLong(f"the prompt does not fit the judge's {context_length} positions")
        return inputs.to(self._model.device)

    def _thinking_off(self, in_parts: bool) -> dict[str, bool]:
        """A processor warns of an option that its template does not know."""
        is_unknown = in_parts and "enable_thinking" not in str(self._processor.chat_template)
        return {} if is_unknown else {"enable_thinking": False}

    def _escape_controls(self, text: str) -> str:
        """A zero-width space keeps what looks like a control token from becoming one."""
        return self._control.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _first_word(self, inputs: Any) -> list[tuple[str, float]]:
        for _ in range(MAX_BLANKS + 1):
            top, cache = self._next_tokens(inputs)
            top_tokens = self._as_text(top)
            if top_tokens[0][0].strip() or not cache:
                break
            inputs = {"input_ids": top.indices[None, :1], **cache}
        return top_tokens

    @torch.inference_mode()
    def _next_tokens(self, inputs: Any) -> tuple[Any, dict[str, Any]]:
        """The likeliest next tokens, and the cache as the keyword that the model takes it by."""
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        # Models name their cache in several ways, but take it back under the name they gave it.
        cache = {k: v for k, v in vars(output).items() if isinstance(v, transformers.Cache)}
        return output.logits[0, -1].float().softmax(-1).topk(TOP_K), cache

    def _as_text(self, top: Any) -> list[tuple[str, float]]:
        texts = self._tokenizer.batch_decode(top.indices[:, None].tolist())
        return list(zip(texts, top.values.tolist(), strict=True))


def _probs(top_tokens: Sequence[tuple[str, float]], verdicts: Sequence[str]) -> VerdictProbs:
    if (probs := from_top_tokens(top_tokens, verdicts)) is None:
        raise OffTopic(f"it would say {top_tokens[0][0]!r}, and none of {list(verdicts)}")
    return probs


def _adapter_config(name: str) -> dict[str, Any]:
    file = Path(name, "adapter_config.json")
    return dict(json.loads(file.read_text(encoding="utf-8"))) if file.is_file() else {}


def _device(name: str) -> torch.device:
    if name != "auto":
        return torch.device(name)
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@functools.cache
def local_judge(name: str, multimodal: bool, device: str) -> LocalJudge:
    """One copy of a model serves every reward that names it."""
    return LocalJudge(name, multimodal, device)
