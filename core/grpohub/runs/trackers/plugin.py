"""Registers the bundled trackers, through the hook that any plugin uses."""

from grpohub.registry.hookspecs import hookimpl


@hookimpl
def grpohub_trackers() -> dict[str, str]:
    return {
        "tensorboard": "grpohub.runs.trackers.board:TensorBoard",
        "wandb": "grpohub.runs.trackers.weights_and_biases:WeightsAndBiases",
    }
