"""All of a hook's settings, validated in one place whatever their source."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from smhook.config import checks, switches, values
from smhook.config.checks import Count, Place, Positive, Regex, Spelling, Whole
from smhook.config.collection import Collection
from smhook.config.reductions import ReductionConfig, as_reduction_config
from smhook.config.schedule import SaveConfig, as_save_config
from smhook.exceptions import ConfigError

#: Marks what an edit of the file can change during training. The rest decides who writes and where.
EDITABLE = "editable"
#: Marks an argument that has no key of its name in a file, and no variable.
NO_KEY = "no key"


def _on_finding(key: str, value: Any) -> Any:
    return value if callable(value) else checks.choice(key, value, ("warn", "stop"))


def _switch_table_or_list(key: str, value: Any) -> Any:
    if values.is_flag(value):
        return values.as_flag(key, value)
    if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
        return values.as_table(key, value)
    return values.as_list(key, value)


Size = Annotated[Count, Spelling(values.as_size)]
ShareOfStep = Annotated[
    float, Meta(gt=0, lt=1, description="a share of the step, such as 0.02 for 2%")
]
WorkerName = Annotated[
    str, Meta(pattern=r"^worker_(0|[1-9]\d*)\Z", description='a name such as "worker_0"')
]
OnFinding = Annotated[str | Callable[[Any], object], Spelling(values.as_word), _on_finding]
Incidents = Annotated[
    Literal["summary", "full", "off"],
    Spelling(lambda key, value: "off" if value is False else values.as_word(key, value)),
]
Tracker = Annotated[str, lambda key, value: checks.choice(key, value, ("wandb", "mlflow"))]
#: The rules and the profiler check their own settings. None means their default.
OpenEnded = Annotated[Any, Spelling(_switch_table_or_list)]


@dataclass(frozen=True)
class Arguments:
    """The hook's arguments, as docs/hook.md describes them.

    A field here is a parameter of BaseHook, a key in a file and a SMHOOK_* variable, and its type
    is its check.
    """

    out_dir: Place
    export_tensorboard: bool = False
    tensorboard_dir: Place | None = None
    dry_run: bool = False
    reduction_config: Annotated[ReductionConfig | None, as_reduction_config, EDITABLE, NO_KEY] = (
        None
    )
    save_config: Annotated[SaveConfig | None, as_save_config, EDITABLE, NO_KEY] = None
    include_regex: Annotated[tuple[Regex, ...], EDITABLE] = ()
    include_collections: Annotated[tuple[str, ...], EDITABLE] = ()
    save_all: Annotated[bool, EDITABLE] = False
    #: smdebug's spelling, which the sources turn into `save_all_workers`. Read that.
    include_workers: Literal["one", "all"] | None = None
    _: KW_ONLY
    save_all_workers: bool = False
    chief_worker: WorkerName = "worker_0"
    rank: Whole | None = None
    world_size: Count | None = None
    strict: bool = False
    overwrite: bool = False
    #: None leaves it to the evidence.
    resume: bool | None = None
    health: Annotated[bool, EDITABLE] = True
    flush_secs: Positive = 10.0
    queue_bytes: Size = 512 << 20
    spool_dir: Place | None = None
    max_bytes: Size | None = None
    max_overhead: ShareOfStep | None = None
    rules: Annotated[OpenEnded, EDITABLE] = None
    on_finding: Annotated[OnFinding, EDITABLE] = "warn"
    notify: Annotated[Any, values.as_urls] = ()
    log_to: tuple[Tracker, ...] = ()
    incidents: Incidents = "summary"
    audit: bool = False
    profile: Annotated[OpenEnded, EDITABLE] = None
    config_file: Annotated[Place | None, NO_KEY] = None


@dataclass(frozen=True, kw_only=True)
class Settings(Arguments):
    """The arguments, checked, and what follows from them."""

    #: Whether one of `rules` asks to stop training. The rules set this, not the user.
    has_stopping_rule: bool = False
    step_limit: Count | None = field(default_factory=switches.step_limit)
    #: Collections as the configuration file sets them, and all that it says.
    collections: Annotated[tuple[Collection, ...], EDITABLE] = ()
    in_file: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.check_fields(self)
        if (self.rank is None) != (self.world_size is None):
            raise ConfigError("rank and world_size go together: give both, or neither.")
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ConfigError(
                f"rank cannot be {self.rank} with world_size={self.world_size}: "
                f"the last is {self.world_size - 1}."
            )

    @property
    def may_stop(self) -> bool:
        """Whether the hook may end training: a callable may raise StopTraining too."""
        return self.on_finding != "warn" or self.has_stopping_rule or self.step_limit is not None

    @property
    def stall_secs(self) -> float:
        """How long a store may make no progress before data is dropped and waits end."""
        return min(max(3 * self.flush_secs, 10.0), 60.0)


def marked(mark: str) -> list[str]:
    """The names of the settings that carry this mark."""
    kinds = checks.field_types(Settings)
    return [name for name, kind in kinds.items() if mark in checks.parts_of(kind)[1]]


#: Of BaseHook.__init__. Each default is None, which leaves the argument to the other sources.
HOOK_SIGNATURE = inspect.Signature(
    [
        each.replace(default=each.empty if each.name == "self" else None, annotation=each.empty)
        for each in inspect.signature(Arguments.__init__).parameters.values()
    ]
)
