"""Tiny random vision-language models with their processors, and rows of images."""

import json
import random

import numpy as np
import torch
import transformers as hf
from PIL import Image

from support.tiny import COMMON, SHAPE, make_tokenizer, words

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 8}
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}{{ 'w0' if m.role == 'user' else 'w1' }} "
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "</s> {% endfor %}"
)


def _llava(tokenizer):
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    settings = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    processor = hf.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **settings)
    return processor, {"vision_config": TOWER | {"model_type": "clip_vision_model"}}


def _idefics3(tokenizer):
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    return processor, {"vision_config": TOWER, "scale_factor": 2}


def _gemma3(tokenizer):
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(
        {"boi_token": "<image>", "eoi_token": "<end>", "image_token": "<soft>"}
    )
    tokenizer.add_tokens(["<soft>"], special_tokens=True)
    images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)
    soft = tokenizer.convert_tokens_to_ids("<soft>")
    config = {"vision_config": TOWER, "mm_tokens_per_image": 4, "image_token_id": soft}
    return processor, config | {"text_config": {"model_type": "gemma3_text"}}


def save_vision_model(folder, family, dtype=torch.float32):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["A", "B", "C", "D"])
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    processor, config = {"llava": _llava, "idefics3": _idefics3, "gemma3": _gemma3}[family](tokenizer)
    text = {"model_type": "llama"} | SHAPE | COMMON | {"vocab_size": 144} | config.pop("text_config", {})
    config = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "text_config": text} | config
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, initializer_range=0.1, **config)
    hf.AutoModelForImageTextToText.from_config(config).to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_questions(folder, count=12):
    """Rows of many lengths, with images of several shapes."""
    (folder / "images").mkdir()
    rows, draw = [], random.Random(0)
    for number in range(count):
        shape = (*draw.choice([(20, 60), (40, 40), (50, 24)]), 3)
        pixels = np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        choices = [words(2, 10 * number + choice) for choice in range(draw.randint(2, 4))]
        row = {"image": f"images/{number}.png", "question": words(draw.randint(3, 20), number)}
        rows.append(row | {"choices": choices, "answer": draw.randrange(len(choices))})
    return write_rows(folder / "questions.jsonl", rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
