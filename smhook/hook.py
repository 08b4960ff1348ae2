"""BaseHook: the arguments and methods that every framework's hook shares."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from smhook._messages import log
from smhook.capture.backend import NUMPY, Backend
from smhook.capture.user_values import add_loss, save_value, set_timestamp
from smhook.cluster.ray import out_of_scratch_folder
from smhook.config import checks, switches
from smhook.config.collection import Collection
from smhook.config.settings import HOOK_SIGNATURE, Settings
from smhook.config.sources import resolve_settings
from smhook.exceptions import ConfigError, StopTraining
from smhook.job import lifecycle
from smhook.job.attempt import Attempt
from smhook.job.succession import Succession
from smhook.model.mode import Mode, as_mode
from smhook.values.info import Kind

H = TypeVar("H", bound="BaseHook")
Location = str | os.PathLike[str]

#: Told of every new hook. `smhook run` learns here that a script has made its own.
creation_watchers: list[Callable[["BaseHook"], None]] = []


class BaseHook(Succession):
    """Records a training job in `out_dir`. docs/hook.md describes the arguments.

    An argument left at None comes from the environment, else from the configuration file, else
    has its default. Nothing is written before the first step. A framework's hook subclasses
    this and drives `self.recorder`: see docs/adding-a-framework.md.
    """

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        bound = HOOK_SIGNATURE.bind(self, *positional, **keywords).arguments
        given = {name: x for name, x in bound.items() if name != "self" and x is not None}
        with out_of_scratch_folder():
            settings = resolve_settings(given)
        self._arguments = given | {"config_file": settings.config_file}
        self._build(settings)
        self._begin_life()
        reason = switches.switched_off() or switches.too_old(
            self.framework, self._framework_version(), self.oldest_version
        )
        if reason:
            log.warning("smhook is off: %s.", reason)
            self.recorder.active = False
        else:
            Attempt.check_destination(settings)
            self._add_listeners()
            lifecycle.register(self)
        self._setup()
        for watcher in creation_watchers:
            watcher(self)

    # On the method, so that a subclass with an __init__ of its own shows that one's signature.
    __init__.__signature__ = HOOK_SIGNATURE  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy does nothing, so a model that holds its hook can be copied and saved."""
        return _inert_copy, (type(self), self.out_dir, os.getpid())

    @classmethod
    def create_from_json_file(cls: type[H], json_file_path: Location | None = None) -> H:
        """A hook set up by a configuration file: this one, or the one the environment names."""
        return cls(config_file=json_file_path)

    # An adapter that finds steps itself overrides these two.

    def _begin_manual_step(self, mode: Mode) -> None:
        self.recorder.begin_step(mode)

    def _end_manual_step(self) -> None:
        self.recorder.end_step()
        if self.recorder.stop_reason is not None:
            raise StopTraining(self.recorder.stop_reason)

    # What to save

    def set_mode(self, mode: Mode | str) -> None:
        """Give the steps from now on this mode, in place of the inferred one."""
        self.recorder.fixed_mode = as_mode(mode)

    def get_collection(self, name: str) -> Collection:
        """The collection of this name, made if there is none."""
        return self.recorder.catalog.collection(name)

    def get_collections(self) -> dict[str, Collection]:
        return dict(self.recorder.catalog.collections)

    def add_collection(self, collection: Collection | str) -> None:
        """Save this collection too."""
        chosen = self.get_collection(collection) if isinstance(collection, str) else collection
        self.recorder.selection.add(chosen)

    # Values from the user

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: object = None
    ) -> None:
        """Store one number as `scalar/<name>`, whatever the schedule.

        `sm_metric` puts it in the `sm_metrics` collection. `timestamp`, a datetime or seconds
        since 1970, is its time in place of the step's.
        """
        name = f"scalar/{name}"
        self.recorder.guard(f"saving {name}", set_timestamp)(self.recorder, name, timestamp)
        self._save(name, Kind.SCALAR, value, ["sm_metrics"] if sm_metric else [])

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] | None = None,
    ) -> None:
        """Store a tensor at this step. With collections, follow their schedule and reductions."""
        collections = checks.strings("collections_to_write", collections_to_write)
        for name in collections:
            self.recorder.selection.select(name)
        self._save(tensor_name, Kind.CUSTOM, tensor_value, collections)

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """smdebug's call for a functional loss: store `<name>_output_0`, if it is selected."""
        kind = Kind.LOSS if "loss" in tensor_name.lower() else Kind.OUTPUT
        self._save(f"{tensor_name}_output_0", kind, tensor_value, ())

    def record_loss(self, loss: Any) -> None:
        """Store the step's `loss`, in place of a detected one. Calls within a step add up."""
        add = functools.partial(add_loss, self.recorder, loss, self._backend_for(loss))
        self.recorder.guard("record_loss", self.recorder.on_current_step)(add)

    def _backend_for(self, value: Any) -> Backend:
        return self.recorder.backend if self.recorder.backend.owns(value) else NUMPY

    def _save(self, name: str, kind: Kind, value: Any, collections: Iterable[str]) -> None:
        recorder = self.recorder
        recorder.guard(f"saving {name}", save_value)(
            recorder, name, kind, value, self._backend_for(value), collections
        )

    @contextlib.contextmanager
    def step(self, mode: Mode | str = Mode.TRAIN) -> Iterator[None]:
        """Make everything inside the block one step, for loops whose steps cannot be detected."""
        recorder = self.recorder
        if recorder.manual:
            raise ConfigError("hook.step() blocks cannot be nested.")
        recorder.guard("beginning a step", self._begin_manual_step)(as_mode(mode))
        recorder.manual = True
        try:
            yield
        finally:
            recorder.manual = False
        recorder.guard("ending a step", self._end_manual_step)()


def _inert_copy(kind: type[H], out_dir: str, pid: int) -> H:
    if pid != os.getpid():
        log.warning("smhook: a hook from another process records nothing here. Make a new one.")
    hook = kind.__new__(kind)
    hook._build(Settings(out_dir))
    hook._begin_life()
    hook.recorder.active = False
    hook._setup()
    return hook
