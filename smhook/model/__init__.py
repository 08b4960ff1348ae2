"""The values that pass between capture, writer, reader and rules."""
