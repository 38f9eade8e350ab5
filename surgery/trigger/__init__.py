"""Train unused embedding rows as a soft prompt that activates an output style."""

lazy from finecut.surgery.trigger.training import Training, TrainResult, train

__all__ = ["TrainResult", "Training", "train"]
