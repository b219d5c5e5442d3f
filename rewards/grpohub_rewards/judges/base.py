"""What the judges share: their options, asking the back end, and the cache of verdicts."""

import hashlib
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

import grpohub as gh
from grpohub_rewards.judges.candidates import Candidate, Reply, blank, has_steps
from grpohub_rewards.judges.endpoint import Endpoint
from grpohub_rewards.judges.layout import prompt_of
from grpohub_rewards.judges.prompts import ShownTask, joined
from grpohub_rewards.judges.trajectories import trajectory_of
from grpohub_rewards.judges.verdicts import (
    Backend,
    CutOff,
    JudgeFailed,
    NoVerdict,
    OffTopic,
    Picture,
    Prompt,
    Rejected,
    TextOnly,
    TooLong,
    VerdictProbs,
)

log = logging.getLogger("grpohub.judge")

IMAGE_JUDGE = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_JUDGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_CACHED = 100_000


@dataclass(kw_only=True, eq=False)
class BaseJudge:
    """The base of the judges. Its fields are their common options."""

    question: str = ""
    rubric: str = ""
    sees: Literal["trajectory", "reply"] = "trajectory"
    image: str = ""
    model: str | None = None
    """Empty is the small default model, as older run folders have it."""
    device: str = "auto"
    url: str = ""
    key_variable: str = ""
    """The environment variable with the key for `url`. OpenAI's own server needs none named."""
    concurrency: PositiveInt = 8
    retries: NonNegativeInt = 3
    request_timeout: PositiveFloat = 60.0
    request: dict[str, Any] | None = None
    max_characters: PositiveInt = 16_000
    _cache: dict[bytes, Future[VerdictProbs]] = field(default_factory=dict, init=False, repr=False)
    last_failure: str | None = field(default=None, init=False, repr=False)
    _warned: set[str] = field(default_factory=set, init=False, repr=False)

    # A judge's small differences are noise, which dividing by a small std would blow up.
    defaults = {"advantages.grpo.std_floor": 0.1}

    @staticmethod
    def local_model(options: dict[str, Any]) -> tuple[str, str] | None:
        """The model that these options load, and its device.

        `grpohub plan` counts it. A judge behind a `url` loads none.
        """
        if options.get("url"):
            return None
        name = options.get("model") or (IMAGE_JUDGE if options.get("image") else TEXT_JUDGE)
        return name, options.get("device", "auto")

    def _connect(self, *verdicts: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._backend: Backend
        if self.url and not self.model:
            raise gh.UsageError("a judge with a `url` needs the name of its `model` too.")
        if self.model is None and not self.image:
            raise gh.UsageError(
                "a judge of text needs its option `model`, because a model that suits a laptop "
                "judges little better than chance. Name a strong instruct model, and for a server "
                f"its `url` too. For a trial, {TEXT_JUDGE} runs on a CPU."
            )
        if self.url and self.model:
            client = gh.ChatClient(
                self.url,
                self.model,
                key_variable=self.key_variable,
                retries=self.retries,
                timeout=self.request_timeout,
            )
            self._backend = Endpoint(client, self.concurrency, self.request or {})
        else:
            from grpohub_rewards.judges.local import local_judge

            name = self.model or (IMAGE_JUDGE if self.image else TEXT_JUDGE)
            self._backend = local = local_judge(name, bool(self.image), self.device)
            for names in verdicts:
                local.check(names)
        self.concurrency = self._backend.concurrency

    def _task(self, episodes: Sequence[gh.Episode]) -> ShownTask:
        if self.image or self.sees == "reply":
            return ShownTask.of(episodes[0])
        return ShownTask.shared_by(episodes)

    def _candidate(self, episode: gh.Episode, task: ShownTask) -> Candidate | None:
        """What there is to judge. None scores lowest, and costs no call."""
        if self.image:
            if (found := episode.attachments.get(self.image)) is None:
                if others := [n for n, a in episode.attachments.items() if "image/" in a[1]]:
                    self._warn_once(f"There is no picture {self.image!r} to judge, only {others}.")
                return None
            if not found[1].startswith("image/"):
                raise ValueError(f"the attachment {self.image!r} is {found[1]}, not a picture")
            return Picture(*found)
        if len(episode.reply) > self.max_characters:
            self._warn_once(
                "A reply is longer than the judge's `max_characters`; it scores lowest."
            )
            return None
        text = episode.reply.strip()
        if self.sees == "reply":
            reply = Reply(text, observations=task.observations(episode))
        else:
            reply = Reply(text, trajectory=trajectory_of(episode, task.messages()))
        return reply if text or has_steps(reply) else None

    def _rubric_and(self, question: str, task: ShownTask) -> Prompt:
        rubric = (*task.filled(self.rubric), "\n") if self.rubric else ()
        return joined(*rubric, *task.filled(question))

    def _instruction(self, question: str, task: ShownTask, verdicts: Sequence[str]) -> Prompt:
        choices = f"{', '.join(verdicts[:-1])} or {verdicts[-1]}"
        return joined(*self._rubric_and(question, task), f" Answer {choices}.")

    def _ask(
        self,
        task: ShownTask,
        candidates: Mapping[str, Candidate],
        instruction: Prompt,
        verdicts: Sequence[str],
    ) -> VerdictProbs | None:
        """The verdicts' probabilities, or None on failure.

        Raises `Rejected` only if the candidates are the cause, which blank ones test.
        """
        try:
            try:
                return self._ask_shortening(task, candidates, instruction, verdicts)
            except Rejected as rejection:
                # `max_characters` bounds a reply, so a context that it fills is set too short.
                if isinstance(rejection, CutOff) and not any(map(has_steps, candidates.values())):
                    raise NoVerdict(str(rejection)) from None
                blanks = {name: blank(candidate) for name, candidate in candidates.items()}
                self._check_without_reply(task, blanks, instruction, verdicts, rejection)
                message = f"A reply scores lowest, as the judge cannot take it: {rejection}"
                self._warn_once(message, type(rejection).__name__)
                raise
        except JudgeFailed as failure:
            self._note_failure(failure)
            return None

    def _ask_shortening(
        self,
        task: ShownTask,
        candidates: Mapping[str, Candidate],
        instruction: Prompt,
        verdicts: Sequence[str],
    ) -> VerdictProbs:
        """A server does not tell its context's size, so tool results are halved until they fit."""
        room = self.max_characters
        prompt = prompt_of(task, candidates, instruction, room)
        while True:
            try:
                return self._ask_once(prompt, verdicts)
            except TextOnly as error:
                raise gh.UsageError(f"task {task.task.id!r} has a picture, but {error}") from None
            except TooLong:
                too_long = prompt
                while prompt == too_long and room:
                    room //= 2
                    prompt = prompt_of(task, candidates, instruction, room)
                if prompt == too_long:
                    raise

    def _check_without_reply(
        self,
        task: ShownTask,
        blanks: Mapping[str, Candidate],
        instruction: Prompt,
        verdicts: Sequence[str],
        rejection: Rejected,
    ) -> None:
        """Raises `JudgeFailed` if the judge does the same when it is not shown the reply."""
        try:
            self._ask_shortening(task, blanks, instruction, verdicts)
        except (OffTopic, CutOff) as error:
            if type(error) is type(rejection):
                raise NoVerdict(str(rejection)) from None
        except Rejected as error:
            raise JudgeFailed(
                f"it cannot take the request even without the reply: {error} Shorten or reword "
                "the task or the rubric, or choose another judge."
            ) from None
        except NoVerdict:
            # The judge took the prompt, which is all that was asked.
            pass

    def _note_failure(self, failure: JudgeFailed) -> None:
        self.last_failure = f"the judge failed: {failure}"
        kind = str(failure).partition(":")[0].partition("'")[0]
        self._warn_once(f"The judge failed, which leaves episodes unscored: {failure}", kind)

    def _request(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs:
        return self._backend.ask(prompt, verdicts)

    def _ask_once(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs:
        """Equal prompts share one call."""
        key = hashlib.sha256(ascii((prompt, verdicts)).encode()).digest()
        with self._lock:
            verdict = self._cache.setdefault(key, new_future := Future[VerdictProbs]())
            if len(self._cache) > MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        if verdict is new_future:
            try:
                new_future.set_result(self._request(prompt, verdicts))
            except BaseException as error:
                with self._lock:
                    self._cache.pop(key, None)
                new_future.set_exception(error)
        return verdict.result()

    def _warn_once(self, message: str, kind: str = "") -> None:
        with self._lock:
            if (kind or message) not in self._warned:
                self._warned.add(kind or message)
                log.warning("%s (shown once)", message)
