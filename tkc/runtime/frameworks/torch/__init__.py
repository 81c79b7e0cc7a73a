"""PyTorch's tensors, autograd and compiler."""
