"""The operations: each checks its arguments, and binds them to a launch."""
