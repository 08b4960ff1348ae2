"""The base of all rules."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from smhook.model.step import Step
from smhook.rules.finding import SEVERITIES, Finding, Severity

if TYPE_CHECKING:
    from smhook.reader.trial import Trial

Verdict = Finding | Iterable[Finding] | None


class Rule:
    """Sees the steps of one attempt in order, and reports what is wrong with them.

    Its parameters are the keyword arguments of its constructor, such as a dataclass's fields.
    Only the first finding of a rule for each layer and severity is kept.
    """

    #: The class's name in snake case, unless the class sets it.
    name: ClassVar[str] = "rule"
    #: What data the rule needs. If this is set, the rule is skipped unless it sets `has_data`.
    needs: ClassVar[str] = ""
    #: False to be spared the steps that have only their loss, metrics and signals.
    every_step: ClassVar[bool] = True
    #: True to see each worker's steps, and not only the chief's.
    all_workers: ClassVar[bool] = False
    #: False for a rule that runs only when it is named.
    by_default: ClassVar[bool] = True
    #: The rules whose findings are shown beneath this one's, when they come no earlier.
    explains: ClassVar[tuple[str, ...]] = ()

    has_data = False
    #: The run, beside the job and afterwards. None inside the job.
    base_trial: "Trial | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
            cls.name = cls.name.lower()

    def start(self) -> None:
        """An attempt begins: set up the state."""

    def observe(self, step: Step) -> Verdict:
        """Look at a step. Return or yield findings; keep nothing that grows with the run."""
        return None

    def conclude(self) -> Verdict:
        """The attempt has ended, or there are no more steps for now and no more will be shown."""
        return None

    def finding(
        self,
        step: Step,
        message: str,
        advice: str = "",
        *,
        severity: Severity = "warning",
        tensor: str | None = None,
        layer: str | None = None,
    ) -> Finding:
        """A finding at this step. `layer` defaults to the layer of `tensor`."""
        if severity not in SEVERITIES:
            raise ValueError(f"severity must be one of {SEVERITIES}, not {severity!r}")
        if layer is None and tensor is not None and tensor in step.infos:
            layer = step.infos[tensor].layer
        place = (step.mode, step.mode_step, step.global_step, step.worker, layer, tensor)
        return Finding(self.name, severity, *place, message, advice)
