"""Scores from gradients: a component's change times the metric's gradient where it writes."""
