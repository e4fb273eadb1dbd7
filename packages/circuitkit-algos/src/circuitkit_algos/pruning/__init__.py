"""Remove components from a model's weights, and repair what remains."""
