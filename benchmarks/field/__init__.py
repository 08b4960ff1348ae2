"""The field trial: other people's training code, with and without smhook. See docs/field.md."""
