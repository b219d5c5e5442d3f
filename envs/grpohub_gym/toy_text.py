"""Adapters for Gymnasium's toy-text environments, whose renders mark the agent by colour alone."""

from typing import Any

from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from grpohub_gym.adapter import TextAdapter


class FrozenLake(TextAdapter):
    goal = "You are @ on a frozen lake. Reach G over the ice F and S, and avoid the holes H."
    actions = ("left", "down", "right", "up")

    def describe(self, observation: Any) -> str:
        lake: Any = self.env.unwrapped
        rows = [[cell.decode() for cell in row] for row in lake.desc]
        row, column = divmod(int(observation), lake.ncol)
        rows[row][column] = "@"
        return "\n".join(" ".join(cells) for cells in rows)


class Taxi(TextAdapter):
    goal = (
        "You drive the taxi @. Pick the passenger up and drop them off at their destination. "
        "You can cross : but not |."
    )
    actions = ("down", "up", "right", "left", "pickup", "dropoff")

    def describe(self, observation: Any) -> str:
        town: Any = self.env.unwrapped
        row, column, passenger, destination = town.decode(int(observation))
        rows = [[cell.decode() for cell in line] for line in town.desc]
        under = rows[1 + row][1 + 2 * column]
        rows[1 + row][1 + 2 * column] = "@"
        places = ["at R", "at G", "at Y", "at B", "in the taxi"]
        facts = f"The passenger is {places[passenger]}. The destination is {places[destination]}."
        if under.isalpha():
            facts += f" You are at {under}."
        return "\n".join([*map("".join, rows), facts])


def asks_for_random_map(gym_id: str, arguments: dict[str, Any]) -> bool:
    """Gymnasium's way to ask is `map_name=None`, for which TOML has no spelling."""
    is_unnamed = arguments.get("map_name", "") in (None, "None", "random")
    return gym_id.startswith("FrozenLake") and is_unnamed and arguments.get("desc") is None


def random_map(seed: int) -> dict[str, Any]:
    """The arguments for FrozenLake with this seed's map, which has a safe path."""
    return {"desc": generate_random_map(seed=seed), "map_name": None}


ADAPTERS = {"FrozenLakeEnv": FrozenLake, "TaxiEnv": Taxi}
