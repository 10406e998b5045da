"""Evaluating, predicting and exporting from a run folder."""
