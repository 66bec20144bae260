# The papers' calibration size. The model is gated: accept its licence and log in to the hub first.
# To serve a result: vllm serve ./out/llama-2-13b/keep-0.8 --trust-remote-code
model: meta-llama/Llama-2-13b-hf
output: out/llama-2-13b
keep: [0.8, 0.6]
calibration:
  data: {path: Salesforce/wikitext, config: wikitext-2-raw-v1, split: train}
  samples: 256
  length: 2048
evaluation:
  data: [{path: Salesforce/wikitext, config: wikitext-2-raw-v1, split: test}]
cluster:
  device: cuda
