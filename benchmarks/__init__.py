"""Benchmarks. ``python -m benchmarks`` times knn_xp beside its peers and checks every answer."""
