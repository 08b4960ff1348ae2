"""Runs that smdebug wrote, read as journals. docs/migrating.md says what differs."""

from smhook.reader.smdebug.source import SmdebugSource, is_present, verify

__all__ = ["SmdebugSource", "is_present", "verify"]
