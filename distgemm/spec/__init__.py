"""What describes a call, with no tensors in it."""
