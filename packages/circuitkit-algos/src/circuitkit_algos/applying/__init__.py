"""What the applications share: general text, a layer-by-layer calibration, and baselines."""
