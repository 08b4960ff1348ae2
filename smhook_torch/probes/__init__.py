"""What the rules' probes are shown of a PyTorch job."""
