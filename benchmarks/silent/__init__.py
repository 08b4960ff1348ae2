"""Silent bugs from public reports, each with a sound twin, on which the verdict is scored."""
