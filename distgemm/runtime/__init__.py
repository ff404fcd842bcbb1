"""Groups, and how their calls are planned, bound and executed."""
