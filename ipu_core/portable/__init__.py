"""Portable implementations of the IPU APIs, for machines without the SDK."""
