"""smhook for MXNet's Gluon: make a `Hook` and call `register_block`. See docs/mxnet.md."""

from importlib.util import find_spec

from smhook import (
    Collection,
    CollectionKeys,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    create_trial,
    modes,
)
from smhook.adapter import install_hint

if find_spec("mxnet") is None:
    raise ModuleNotFoundError(install_hint("MXNet", "mxnet"), name="mxnet")

from smhook_mx.hook import Hook, get_hook

__all__ = [
    "Collection",
    "CollectionKeys",
    "Hook",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "get_hook",
    "modes",
]
