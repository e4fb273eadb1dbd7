"""Exact activation patching: grids over layers, heads and positions, and paths between nodes."""
