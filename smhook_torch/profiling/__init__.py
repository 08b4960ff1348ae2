"""PyTorch's side of the profiler: phases, loader events and torch.profiler windows."""
