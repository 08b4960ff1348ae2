"""How findings name a layer."""

from smhook_torch.models.model import Layer


def name_of(layer: Layer | None) -> str | None:
    """Its path; the root has none, and goes by the model's name."""
    return None if layer is None else layer.path or layer.model.name
