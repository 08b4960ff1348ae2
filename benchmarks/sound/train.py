"""Seeds everything and runs one training: `SEED=1 python -m benchmarks.sound.train THEME NAME`."""

import importlib
import random
import sys

import numpy as np

from benchmarks.sound.data import SEED

if __name__ == "__main__":
    theme = importlib.import_module(f"benchmarks.sound.trainings.{sys.argv[1]}")
    random.seed(SEED)
    np.random.seed(SEED)
    if hasattr(theme, "torch"):
        theme.torch.manual_seed(SEED)
    if hasattr(theme, "keras"):
        theme.keras.utils.set_random_seed(SEED)
    getattr(theme, sys.argv[2])()
