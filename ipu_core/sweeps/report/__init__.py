"""The comparison of runs, as tables and as a page."""
