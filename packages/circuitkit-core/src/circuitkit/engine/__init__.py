"""Runs stock Hugging Face modules on packed tokens: record, differentiate, mask.

Axes have the same names throughout. `token` counts the packed tokens of a pass, `read` the ones
whose logits a metric needs, and `copy` the masks that are stacked in one pass.
"""
