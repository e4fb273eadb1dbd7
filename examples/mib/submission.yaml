# Every task and model of MIB's circuit track: circuitkit mib-submission examples/mib/submission.yaml
method: EAP-IG-inputs
output_dir: results/mib
discovery:
  algorithm: eap-ig
  level: edge
  data_params: {num_examples: 100}
models:
  - name: gpt2
    model: {name: openai-community/gpt2, precision: float32}
    tasks: [&ioi {task: mib_ioi, data_params: {num_examples: 1000}}]
  - name: qwen2.5
    model: {name: Qwen/Qwen2.5-0.5B}
    tasks: [*ioi, mib_mcqa]
  - name: gemma2
    model: {name: google/gemma-2-2b}
    tasks: [*ioi, mib_mcqa, mib_arc_easy]
  - name: llama3
    model: {name: meta-llama/Llama-3.1-8B}
    tasks:
      - *ioi
      - mib_mcqa
      - mib_arithmetic_addition
      - mib_arithmetic_subtraction
      - mib_arc_easy
      - mib_arc_challenge
