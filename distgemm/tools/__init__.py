"""The command line, and what it runs. Nothing else in the package imports these."""

VERSION = "0.1.0"  # of the whole package; pyproject.toml reads it here
