"""Passes in which some components are replaced by their ablation values."""
