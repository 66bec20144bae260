"""Tiny random models, a tokenizer and text, made without a network."""

import json
import random
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = [f"w{index}" for index in range(124)]
VOCABULARY = ["<unk>", "<s>", "</s>", "<pad>", *WORDS]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
COMMON = {
    "vocab_size": len(VOCABULARY),
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "initializer_range": 0.1,
}
SHAPES = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": {
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    },
}


def make_tokenizer(bos=True):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def make_model(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SHAPES.get(family, SHAPE) | COMMON | config)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def save_model(folder, family="llama", dtype=torch.float32, shard_size="1GB", **config):
    make_model(family, **config).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def edit_weights(folder, edit):
    """Calls `edit` on the tensors of a single-file checkpoint, and saves them again."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def write_corpus(path, count=4000, seed=0):
    Path(path).write_text(words(count, seed))
    return Path(path)


def write_job(path, fields):
    Path(path).write_text(yaml.safe_dump(fields))
    return str(path)


def tensors_of(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def forms_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())["rankfold"]["modules"]


def random_tokens(sequences, length, seed=0):
    return torch.randint(
        4, len(VOCABULARY), (sequences, length), generator=torch.Generator().manual_seed(seed)
    )


@torch.no_grad()
def logits_of(model, tokens=None):
    return model(random_tokens(3, 24) if tokens is None else tokens).logits.float()
