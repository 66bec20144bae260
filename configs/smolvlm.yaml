# A vision-language model, calibrated on 64 image questions and scored on 136 others.
# Each row has `image`, `question`, `choices` and `answer`; docs/data.md has the other layouts.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output: out/smolvlm
keep: [0.9, 0.7, 0.5]
targets: qkv
calibration:
  data:
    path: scienceqa.jsonl
    processor: {do_image_splitting: false}   # one tile of 64 tokens for each image, not up to 17
  samples: 64
evaluation:
  samples: 136
