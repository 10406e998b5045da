"""Labelled images: the built-in data sets, and folders of files."""
