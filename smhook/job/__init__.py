"""One launch of a training job: who writes, from which step, and how it ends."""
