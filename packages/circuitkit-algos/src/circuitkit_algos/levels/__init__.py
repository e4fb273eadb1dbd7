"""The neuron and edge levels. Core has the node level, and these are plugins like any other."""
