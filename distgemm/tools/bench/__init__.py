"""`distgemm bench`: cases, rigs, baselines, timing and reports."""
