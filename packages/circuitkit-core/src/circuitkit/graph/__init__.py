"""A model's components, their scores, and the selection of a circuit from them."""
