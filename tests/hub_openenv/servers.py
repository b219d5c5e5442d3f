"""Environments on OpenEnv's own server library, each under its own path. Usage: servers.py PORT"""

import base64
import io
import os
import signal
import sys
import time

import numpy as np
import PIL.Image
import pydantic
import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.utilities.types import Audio, Image
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    """Walk along the line."""

    by: int

    @pydantic.field_validator("by")
    @classmethod
    def is_not_13(cls, by):
        if by == 13:
            raise ValueError("unlucky")
        return by


class Position(Observation):
    position: int
    goal: int


class Walk(Environment):
    """A step of 0 has no reward, a step of 7 raises, and the goal depends on the seed."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    resets = 0

    def reset(self, seed=0, seconds=0.0):
        Walk.resets += 1
        if str(Walk.resets) == os.environ.get("DIE_AT_RESET"):
            os.kill(os.getpid(), signal.SIGKILL)
        self.position, self.goal, self.seconds = 0, 3 + seed % 3, seconds
        return Position(position=0, goal=self.goal, metadata={"secret": 42})

    def step(self, action):
        time.sleep(self.seconds)
        if action.by == 7:
            raise ValueError("too far")
        self.position += action.by
        done = self.position == self.goal
        reward = 10 if done else -0.25 * abs(action.by) or None
        return Position(position=self.position, goal=self.goal, reward=reward, done=done)


class Unseeded(Walk):
    def reset(self, seed=0):
        return super().reset(seed=Walk.resets)


class Shout(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shout")

        @tools.tool
        def shout(text: str) -> str:
            """Say it louder."""
            return text.upper()

        super().__init__(tools)

    def reset(self):
        return Observation()

    def _step_impl(self, action, **unused):
        raise ValueError("only tools")

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(action, CallToolAction) and not observation.error:
            observation.reward = len(action.arguments["text"])
        return observation


def filled(colour):
    return PIL.Image.new("RGB", (40, 30), colour)


def png(colour):
    file = io.BytesIO()
    filled(colour).save(file, "PNG")
    return file.getvalue()


class Camera(Shout):
    def __init__(self):
        tools = FastMCP("camera")

        @tools.tool
        def take(text: str):
            """Photograph a colour, or record a sound."""
            return Audio(data=b"RIFF") if text == "sound" else ["Here.", Image(data=png(text))]

        MCPEnvironment.__init__(self, tools)


class View(Observation):
    encoded: str
    rows: list[list[list[int]]]


class Screen(Walk):
    def reset(self, seed=0):
        rows = np.array(filled("blue").resize((40, 40))).tolist()
        return View(encoded=base64.b64encode(png("red")).decode(), rows=rows)


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/walk", create_fastapi_app(Walk, Move, Position, max_concurrent_envs=16))
    app.mount("/single", create_fastapi_app(Walk, Move, Position, max_concurrent_envs=1))
    app.mount("/unseeded", create_fastapi_app(Unseeded, Move, Position))
    app.mount("/shout", create_fastapi_app(Shout, CallToolAction, CallToolObservation))
    app.mount("/camera", create_fastapi_app(Camera, CallToolAction, CallToolObservation))
    app.mount("/screen", create_fastapi_app(Screen, Move, View))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
