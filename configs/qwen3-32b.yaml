# An 18 GB checkpoint from eight GPUs, for `vllm serve ./out/qwen3-32b`.
# To submit it, set `output` to a shared folder or an s3:// prefix.
model: Qwen/Qwen3-32B
output: out/qwen3-32b
size: 18GB
format: compressed-tensors
calibration:
  data: {path: allenai/c4, config: en, split: train}
  samples: 256
  length: 2048
cluster:
  device: cuda
  workers: 8
