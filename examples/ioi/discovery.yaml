model: {name: gpt2, precision: float32}
discovery:
  algorithm: eap-ig
  task: task.yaml
  level: edge
pruning: {target_sparsity: 0.98}
output_path: results/ioi_edges.pt
