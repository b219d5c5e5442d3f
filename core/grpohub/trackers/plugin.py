"""Registers the bundled trackers, through the hook that any plugin uses."""

from grpohub.hub.hookspecs import hookimpl


@hookimpl
def grpohub_trackers() -> dict[str, str]:
    return {
        "tensorboard": "grpohub.trackers.board:TensorBoard",
        "wandb": "grpohub.trackers.weights_and_biases:WeightsAndBiases",
    }
