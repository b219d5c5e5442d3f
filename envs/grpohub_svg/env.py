"""Drawing a described scene."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import pydantic

import grpohub as gh
from grpohub_svg.figures import Figure, described, drawn, layout, single_figures
from grpohub_svg.free_scenes import free_scenes
from grpohub_svg.markup import Allowed, BadDrawing
from grpohub_svg.pixels import share_right
from grpohub_svg.rendering import render

log = logging.getLogger("grpohub.svg")

LAYOUTS = {"train": 100_000, "eval": 64}
TOKENS_FOR_A_FIGURE = 48
TOKENS_FOR_A_SCENE = 1024
TOKENS_TO_REASON = 256

QUESTION = "Is this a picture of {scene}?"
VETO = "Is there any text in the image?"
EXAMPLE = '<svg viewBox="0 0 100 100"><circle cx="50" cy="50" r="40" fill="teal"/></svg>'
WARM_UP_NOTE = (
    "svg: GRPO alone does not improve the default model, SmolLM2-135M. It needs an SFT warm-up:\n"
    "  grpohub sft svg --steps 10 --set optimizer.lr=1e-3 --set optimizer.warmup=2 "
    "--out runs/svg-warm\n"
    "  grpohub train svg --steps 24 --model runs/svg-warm"
)


class Svg(gh.SingleTurnEnv):
    """Draw a described scene in SVG. A multimodal judge scores the rendered picture.

    A drawing that cannot be rendered scores 0. Evaluation scenes never appear in training.
    """

    class Config(gh.EnvConfig):
        level: Literal["shape", "layout", "scene"] = "shape"
        """One coloured `shape`, a `layout` of several in named places, or a free `scene`."""
        figures: int = pydantic.Field(2, ge=2, le=4)
        """Shapes in a layout."""
        reasoning: bool = False
        """Whether to ask for a plan in words before the drawing."""
        size: int = pydantic.Field(224, ge=64, le=1024)
        """The side of the picture, in pixels."""
        allow_text: bool = False
        """Whether <text> is allowed. A judge can mistake the words of a scene for the scene."""
        allow_images: bool = False
        """Whether PNG and JPEG images may be embedded."""

    config: Config

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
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
            "steps": 20,
            "optimizer.lr": 3e-4,
            "sampling.max_tokens": tokens,
            "advantages.grpo.std_floor": 0.1,
        }

    @classmethod
    def load(cls, config: Config) -> None:
        # An environment is not told the model or the command, so this is a note, not a warning.
        # Its commands are those of docs/recipes/svg-*.toml, which were run at the default level.
        if config.level == "shape":
            log.info(WARM_UP_NOTE)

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
        ask = "Plan it in a sentence or two, then write" if self.config.reasoning else "Write only"
        prompt = f"A teal circle in SVG is {EXAMPLE}\nDraw {scene}. {ask} the SVG."
        return gh.Task(name, prompt, data={"scene": scene, "figures": [list(f) for f in figures]})

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """The step's reward is the check by pixels, so `--reward env` trains with no judge."""
        figures = self._figures()
        allowed = Allowed(self.config.allow_text, self.config.allow_images)
        try:
            png = render(action, self.config.size, allowed)
        except BadDrawing as reason:
            self.metrics = {"rendered": 0} | ({"pixels": 0} if figures else {})
            self.attach("failure", str(reason).encode(errors="replace"), "text/plain")
            return f"No picture: {reason}.", 0.0, True, False, {"failure": str(reason)}
        self.attach("drawing", png, "image/png")
        self.metrics = {"rendered": 1.0} | (
            {"pixels": share_right(png, figures)} if figures else {}
        )
        return "", self.metrics.get("pixels", 0.0), True, False, {}

    def solve(self) -> str | None:
        if not (figures := self._figures()):
            return None
        plan = f"I will draw {described(figures)} on a white ground.\n"
        return plan + drawn(figures) if self.config.reasoning else drawn(figures)

    def _figures(self) -> list[Figure]:
        return [Figure(*fields) for fields in self.task.data.get("figures", ())]
