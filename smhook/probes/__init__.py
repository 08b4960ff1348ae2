"""What `health` derives for the rules beyond statistics. docs/health.md is the adapter's guide."""

from smhook.probes.loaders import Loaders
from smhook.probes.probes import LayerMode, Probes
from smhook.values.names import ACTIVATIONS, Motion, Origin
from smhook.values.samples import sample_batch, sample_rows, sample_units

__all__ = [
    "ACTIVATIONS",
    "LayerMode",
    "Loaders",
    "Motion",
    "Origin",
    "Probes",
    "sample_batch",
    "sample_rows",
    "sample_units",
]
