"""The audit: running a model again, to see what one of its outputs depends on.

An adapter makes a `Rerun` on the steps for which `Audit.is_due`. All else is decided here.
"""

from smhook.adapter.audit.rerun import CannotAudit, Point, Rerun
from smhook.adapter.audit.turns import Audit

__all__ = ["Audit", "CannotAudit", "Point", "Rerun"]
