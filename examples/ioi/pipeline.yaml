model: gpt2
task: ioi                 # or the path of a task file
precision: bfloat16
output_dir: ./results
discovery: {algorithm: eap-ig, level: node, sparsity: 0.3, n_examples: 128, batch_size: 4, scope: both}
evaluate: {pillars: [patching, ablation, baselines]}
applications:
  - {type: prune, sparsity: 0.3, scope: heads}
export: {path: ./checkpoints/pruned}
