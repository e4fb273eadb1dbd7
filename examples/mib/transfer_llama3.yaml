# The published table for this family: circuitkit transfer examples/mib/transfer_llama3.yaml
pairs:
  - {source: meta-llama/Llama-3.2-1B, target: meta-llama/Llama-3.2-3B}
  - {source: meta-llama/Llama-3.2-1B, target: meta-llama/Llama-3.1-8B}
  - {source: meta-llama/Llama-3.2-3B, target: meta-llama/Llama-3.1-8B}
  - {source: meta-llama/Llama-3.2-3B, target: meta-llama/Llama-3.2-1B}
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
