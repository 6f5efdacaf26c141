"""Compiled screens. Each does the same steps as a portable one, and the same tests hold them equal."""
