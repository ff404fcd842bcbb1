"""How ranks agree on a call, share memory, move chunks and fail together."""
