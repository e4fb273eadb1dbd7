# The published table for this family: circuitkit transfer examples/mib/transfer_qwen2.5.yaml
pairs:
  - {source: Qwen/Qwen2.5-0.5B, target: Qwen/Qwen2.5-1.5B}
  - {source: Qwen/Qwen2.5-0.5B, target: Qwen/Qwen2.5-3B}
  - {source: Qwen/Qwen2.5-1.5B, target: Qwen/Qwen2.5-3B}
tasks:
  - mib_ioi
  - mib_mcqa
  - mib_arithmetic_addition
  - mib_arithmetic_subtraction
  - mib_arc_easy
  - mib_arc_challenge
output_dir: results/transfer
settings:
  recipe: paper
  methods: [nap, nap-ig-inputs, nap-ig-activations]
  num_examples: 100
  epochs: 3
  learning_rate: 0.1
  sparsity_weight: 0.1
