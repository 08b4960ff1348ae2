"""The bytes and file names that writer and reader share. docs/format.md specifies them."""
