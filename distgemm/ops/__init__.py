"""The operations: each checks its call, resolves it among the ranks, and knows its shapes."""
