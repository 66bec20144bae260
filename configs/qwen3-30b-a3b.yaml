# A mixture of 128 experts, from 61 GB to 18 GB, for `vllm serve ./out/qwen3-30b-a3b`.
# Varied text reaches more of the experts; the report counts those that saw too little.
model: Qwen/Qwen3-30B-A3B
output: out/qwen3-30b-a3b
size: 18GB
format: compressed-tensors
calibration:
  data: {path: allenai/c4, config: en, split: train}
  samples: 256
  length: 2048
cluster:
  device: cuda
  workers: 8
