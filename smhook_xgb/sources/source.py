from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from smhook.adapter import Kind, OpenStep
from smhook.probes import Probes
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.given import Given


class Source:
    """It lives for one fit, so it can build on what it worked out in earlier rounds."""

    #: The collections that its values are in. The first gives the source its name.
    collections: ClassVar[tuple[str, ...]]
    kind: ClassVar[Kind] = Kind.TABLE
    #: Whether it has to read some rounds' trees apart from the rest.
    slices: ClassVar[bool] = False

    def __init__(self, ensemble: Ensemble, given: Given) -> None:
        self.ensemble = ensemble
        self.given = given

    def obstacle(self) -> str | None:
        """Why there can be no values in this fit, if there can't."""
        if self.slices and self.ensemble.is_refreshing:
            return 'XGBoost does not give out a round\'s trees under process_type="update"'
        return None

    def names(self) -> Iterable[str]:
        """All that `values` could hold, for patterns to be tried on."""
        return ()

    def values(self) -> Mapping[str, Any]:
        """Numbers and arrays by name, as of the round that has just ended."""
        return {}

    def feed(self, probes: Probes, step: OpenStep) -> None:
        """Show the rules what they need. It follows `values`, on the rounds of `health`."""
