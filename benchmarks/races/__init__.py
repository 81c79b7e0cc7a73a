"""Sets in which every contestant goes through PyTorch's autograd, and its peak memory is measured too."""
