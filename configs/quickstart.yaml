# A small chat model, calibrated on text that it writes itself. Runs on two CPU cores.
# To serve the result: transformers serve ./out/quickstart --trust-remote-code
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/quickstart
size: 105MB   # of 272 MB
calibration:
  data: self
  samples: 24
  length: 256
evaluation:
  samples: 4
