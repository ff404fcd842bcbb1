"""The operations under autograd and torch.compile."""
