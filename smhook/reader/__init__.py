"""Reading a run, during training or after it. No framework is needed and no stored code runs."""
