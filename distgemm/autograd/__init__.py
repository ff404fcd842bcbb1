"""The operations under autograd, autocast and torch.compile."""
