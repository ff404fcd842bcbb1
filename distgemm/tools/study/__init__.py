"""Scaling studies: which points to run, measuring or projecting them, and reporting on them."""
