"""Starting a loader's workers so that they report each batch."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch

from smhook._messages import log
from smhook.config.sources import resolve_settings
from smhook.exceptions import ConfigError
from smhook.job import order
from smhook.profiler import sagemaker
from smhook.profiler.batches import Rings, start_worker
from smhook.profiler.config import parse_profile
from smhook_torch.patching import Method, Patch, calling

ITERATOR = dataloader._MultiProcessingDataLoaderIter
FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)

#: The latest loaders whose workers started before there was a hook, and the patch that saw them.
_early_rings: deque[tuple[weakref.ref[Any], Rings]] = deque(maxlen=16)
_early_undo: list[Callable[[], None]] = []


def start_timed(
    keep: Callable[[weakref.ref[Any], Rings], None],
    failed: Callable[[str, BaseException], None],
    original: Method,
    iterator: Any,
    loader: DataLoader[Any],
) -> None:
    """Run an iterator's `__init__`, and hand `keep` the rings that its workers will write."""
    own_function = loader.worker_init_fn
    try:
        rings = Rings(loader.num_workers, loader.prefetch_factor or 0)
    except OSError as error:
        failed("timing loader workers", error)
    else:
        keep(weakref.ref(iterator), rings)
        loader.worker_init_fn = functools.partial(start_worker, rings, FETCHERS, own_function)
    try:
        original(iterator, loader)
    finally:
        loader.worker_init_fn = own_function


def watch_early() -> Callable[[], object]:
    """For `smhook run`, whose hook is made after the first epoch's workers. Returns the undo."""
    if _will_profile():
        around = functools.partial(
            start_timed,
            lambda iterator, rings: _early_rings.append((iterator, rings)),
            lambda what, error: log.warning("smhook: %s failed: %s.", what, error),
        )
        _early_undo.append(Patch(ITERATOR, "__init__", calling(around)).undo)
    return take_early_rings


def take_early_rings() -> list[tuple[weakref.ref[Any], Rings]]:
    """End `watch_early`, and give the rings of the loaders that are still being read."""
    while _early_undo:
        _early_undo.pop()()
    taken = [each for each in _early_rings if each[0]() is not None]
    _early_rings.clear()
    return taken


def _will_profile() -> bool:
    arguments = order.Order.current().arguments if order.VARIABLE in os.environ else {}
    try:
        setting = resolve_settings({"out_dir": os.curdir, **arguments}).profile
        if setting is not None:
            return parse_profile(setting) is not None
    except ConfigError:  # the hook will report it
        return False
    smdebug_file = sagemaker.profiler_config_path()
    return smdebug_file is not None and os.path.exists(smdebug_file)
