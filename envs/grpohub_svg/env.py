"""Drawing a described scene."""

from collections.abc import Sequence
from typing import Any, Literal

import pydantic

import grpohub as gh
from grpohub_svg.figures import Figure, described, drawn, layout, single_figures
from grpohub_svg.free_scenes import free_scenes
from grpohub_svg.markup import Allowed, BadDrawing
from grpohub_svg.pixels import share_right
from grpohub_svg.rendering import render

LAYOUTS = {"train": 100_000, "eval": 64}
TOKENS_FOR_A_FIGURE = 48
TOKENS_FOR_A_SCENE = 1024
TOKENS_TO_REASON = 256

QUESTION = "Is this a picture of {scene}?"
VETO = "Is there any text in the image?"
REVISE = "This is your drawing. Write the whole SVG again to change it, or say that it is done."
RETRY = "Write the whole SVG again."
DONE = "It is done."
CIRCLE = Figure("teal", "circle")
EXAMPLES = (Figure("navy", "star"), Figure("olive", "square"), CIRCLE, Figure("maroon", "triangle"))
"""No task asks for the colours of these examples, so none of them is an answer."""


class Svg(gh.Env):
    """Draw a described scene in SVG. A multimodal judge scores the rendered picture.

    A drawing that cannot be rendered scores 0. Evaluation scenes never appear in training.
    """

    class Config(gh.EnvConfig):
        level: Literal["shape", "layout", "scene"] = "shape"
        """One coloured `shape`, a `layout` of several in named places, or a free `scene`."""
        figures: int = pydantic.Field(2, ge=2, le=4)
        """Shapes in a layout."""
        examples: bool = True
        """Whether the prompt has a worked example of each shape, or only a circle's markup."""
        reasoning: bool = False
        """Whether to ask for a plan in words before the drawing."""
        size: int = pydantic.Field(224, ge=64, le=1024)
        """The side of the picture, in pixels."""
        allow_text: bool = False
        """Whether <text> is allowed. A judge can mistake the words of a scene for the scene."""
        allow_images: bool = False
        """Whether PNG and JPEG images may be embedded."""
        revisions: int = pydantic.Field(0, ge=0, le=16)
        """Further turns, in each of which the model sees its last drawing and may redraw. They
        need a vision-language model."""

    config: Config

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        self.max_turns = 1 + self.config.revisions
        level = self.config.level
        reasoning = self.config.reasoning
        veto = "" if self.config.allow_text else VETO
        self.rewards = {
            "judge": gh.Reward("judge", image="drawing", question=QUESTION, veto=veto),
            "legibility": gh.Reward("legibility", 0, before="<svg", empty=0 if reasoning else None),
        }
        count = 1 if level == "shape" else self.config.figures
        tokens = TOKENS_FOR_A_SCENE if level == "scene" else 32 + count * TOKENS_FOR_A_FIGURE
        if reasoning:
            tokens += TOKENS_TO_REASON
        self.defaults = {
            "steps": 16,
            "batch.group_size": 6,
            "optimizer.lr": 2e-4,
            "optimizer.warmup": 2,
            "sampling.max_tokens": tokens,
            "advantages.grpo.std_floor": 0.1,
            "eval.every": 16,
            # The first level has only 10 held-out scenes.
            "eval.draws": 4 if level == "shape" else 1,
        }

    def tasks(self, split: str) -> Sequence[gh.Task]:
        if self.config.level == "scene":
            return [self._task(scene, scene, []) for scene in free_scenes(split)]
        if self.config.level == "shape":
            return [self._task(str(f), str(f), [f]) for f in single_figures(split)]

        def task(number: int) -> gh.Task:
            figures = layout(name := f"{split}-{number}", split, self.config.figures)
            return self._task(name, described(figures), figures)

        return gh.LazyTasks(LAYOUTS[split], task)

    def _task(self, name: str, scene: str, figures: list[Figure]) -> gh.Task:
        data = {"scene": scene, "figures": [list(figure) for figure in figures]}
        return gh.Task(name, self._prompt(scene), data=data)

    def _prompt(self, scene: str) -> str | list[dict[str, str]]:
        if not self.config.examples:
            return f"A teal circle in SVG is {drawn([CIRCLE])}\n{self._request(scene)}"
        messages = []
        for figure in EXAMPLES:
            messages.append({"role": "user", "content": self._request(str(figure))})
            messages.append({"role": "assistant", "content": self._solution([figure])})
        return [*messages, {"role": "user", "content": self._request(scene)}]

    def _request(self, scene: str) -> str:
        ask = "Plan it in a sentence or two, then write" if self.config.reasoning else "Write only"
        return f"Draw {scene}. {ask} the SVG."

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._turns = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """The last step's reward is the check by pixels, so `--reward env` trains with no judge."""
        self._turns += 1
        if "drawing" in self.attachments and "<svg" not in action:
            return "", self._pixels(), True, False, {}
        failure = self._draw(action)
        info = {"failure": failure} if failure else {}
        if self._turns > self.config.revisions:
            return f"No picture: {failure}." if failure else "", self._pixels(), True, False, info
        if failure:
            return f"No picture: {failure}. {RETRY}", 0.0, False, False, info
        image = {"type": "image", "image": self.attachments["drawing"].data}
        content = [image, {"type": "text", "text": REVISE}]
        return [{"role": "user", "content": content}], 0.0, False, False, info

    def on_end(self, stop: str) -> float:
        return self._pixels()

    def solve(self) -> str | None:
        if self._pixels() == 1:
            return DONE
        figures = self._figures()
        return self._solution(figures) if figures else None

    def _draw(self, reply: str) -> str | None:
        """Replace the drawing by the reply's, even if that fails. Returns why it failed."""
        figures = self._figures()
        allowed = Allowed(self.config.allow_text, self.config.allow_images)
        self.attachments = {}
        self.metrics = {"revisions": self._turns - 1} if self.config.revisions else {}
        try:
            png = render(reply, self.config.size, allowed)
        except BadDrawing as reason:
            self.metrics |= {"rendered": 0} | ({"pixels": 0} if figures else {})
            self.attach("failure", str(reason).encode(errors="replace"), "text/plain")
            return str(reason)
        self.attach("drawing", png, "image/png")
        self.metrics |= {"rendered": 1.0}
        if figures:
            self.metrics["pixels"] = share_right(png, figures)
        return None

    def _pixels(self) -> float:
        return float(self.metrics.get("pixels", 0))

    def _solution(self, figures: list[Figure]) -> str:
        plan = f"I will draw {described(figures)} on a white ground.\n"
        return plan + drawn(figures) if self.config.reasoning else drawn(figures)

    def _figures(self) -> list[Figure]:
        return [Figure(*fields) for fields in self.task.data.get("figures", ())]
