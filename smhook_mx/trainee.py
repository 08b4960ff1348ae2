"""What tells one Gluon training from another: its weights, and its optimizer."""

from collections.abc import Mapping
from typing import Any

from smhook.adapter import Trainee
from smhook_mx.models import Models


class GluonTrainee(Trainee):
    def __init__(self, models: Models) -> None:
        self._models = models

    def weights(self) -> Mapping[str, Any]:
        """By their place, since Gluon numbers its names through the whole process."""
        return {
            f"{place}/{each.layer.path}": each.copies[0]
            for place, each in enumerate(self._models.parameters.values())
            if each.is_trainable and each.copies and each.copies[0].stype == "default"
        }

    def flat(self, tensor: Any) -> Any:
        return tensor.detach().reshape(-1)

    def updates(self) -> int | None:
        return next((int(x.optimizer.num_update) for x in self._models.trainers()), None)

    def hyperparameters(self) -> Mapping[str, object]:
        parameters = self._models.parameters.values()
        found: dict[str, object] = {
            "parameters": sum(int(x.copies[0].size) for x in parameters if x.copies)
        }
        for trainer in self._models.trainers()[:1]:
            optimizer = trainer.optimizer
            found |= {"optimizer": type(optimizer).__name__, "lr": optimizer.lr, "wd": optimizer.wd}
        return found
