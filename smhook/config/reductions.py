"""Which statistics to store in place of a whole tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

from smhook.config import checks
from smhook.exceptions import ConfigError

REDUCTIONS = ("min", "max", "mean", "std", "variance", "sum", "prod")
NORMS = ("l1", "l2")


class ReductionConfig:
    """Statistics to store. With any given, the tensor itself is kept only if `save_raw_tensor`.

    The `abs_` lists apply to the tensor's magnitudes. Shapes are always recorded, so
    `save_shape` matters only when nothing else is asked for.
    """

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = _names("reductions", reductions, REDUCTIONS)
        self.abs_reductions = _names("abs_reductions", abs_reductions, REDUCTIONS)
        self.norms = _names("norms", norms, NORMS)
        self.abs_norms = _names("abs_norms", abs_norms, NORMS)
        self.save_raw_tensor: bool = checks.checked("save_raw_tensor", save_raw_tensor, bool)
        self.save_shape: bool = checks.checked("save_shape", save_shape, bool)

    @property
    def columns(self) -> tuple[str, ...]:
        """The statistics under their stored names, such as "abs_max"."""
        of_magnitudes = [f"abs_{name}" for name in self.abs_reductions + self.abs_norms]
        return (*self.reductions, *self.norms, *of_magnitudes)

    @property
    def keeps_tensor(self) -> bool:
        return self.save_raw_tensor or not (self.columns or self.save_shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReductionConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        given = (f"{key}={value}" for key, value in vars(self).items() if value)
        return f"ReductionConfig({', '.join(given)})"


def _names(argument: str, value: Any, valid: Sequence[str]) -> list[str]:
    names = checks.strings(argument, value)
    for name in names:
        if name not in valid and name in REDUCTIONS + NORMS:
            right = "norms" if name in NORMS else "reductions"
            raise ConfigError(f"{argument}: {name!r} belongs in {right}=[{name!r}].")
        checks.choice(argument, name, valid)
    return names


def as_reduction_config(argument: str, value: Any) -> ReductionConfig | None:
    if value is None or isinstance(value, ReductionConfig):
        return value
    raise ConfigError(
        f'{argument} must be a ReductionConfig, such as ReductionConfig(["mean"]), not {value!r}.'
    )
