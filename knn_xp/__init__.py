"""Exact k-nearest neighbours on the Python array API."""
