"""The attribution graph of one prompt (Ameisen et al., 2025).

1. Run the real model. Holding attention patterns and norms' scales as they were makes it linear
   between one MLP's output and another's input (`frozen.py`).
2. The MLPs' *units* are their neurons, or transcoders' features (`neurons.py`, `features.py`).
3. An edge is what one node writes, times the gradient of another's input there (`edges.py`).
4. Follow the edges back from the logits to get each node's influence, and prune (`influence.py`).
5. Ablate nodes in the real model, and compare with what the graph predicts (`interventions.py`).
"""
