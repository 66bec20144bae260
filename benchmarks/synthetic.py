"""Random models of real widths, and text for them, made without a network and one layer at a time."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers


@dataclass(frozen=True)
class Shape:
    family: str
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    depth: int  # of the whole model
    settings: dict = field(default_factory=dict)  # further keys of its config


EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 400}
MANY_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "llama-7b": Shape("llama", 4096, 11008, 32, 32, 128, 32000, 32),
    "qwen3-32b": Shape("qwen3", 5120, 25600, 64, 8, 128, 151936, 64),
    "qwen3-32b-quarter": Shape("qwen3", 1280, 6400, 16, 2, 128, 2048, 64),
    "qwen3-32b-eighth": Shape("qwen3", 640, 3200, 8, 1, 128, 18992, 64),
    # The same weights in all, with the MLP cut into experts.
    "experts-eighth": Shape("qwen3_moe", 640, 3200, 8, 1, 128, 18992, 64, EXPERTS),
    "qwen3-30b-a3b": Shape("qwen3_moe", 2048, 6144, 32, 4, 128, 151936, 48, MANY_EXPERTS),
    "larger": Shape("qwen3", 384, 1280, 6, 2, 64, 8192, 4),
    "small": Shape("llama", 128, 384, 4, 2, 32, 1024, 2),
}


def words(count, vocabulary, seed=0):
    """One token each, with the long tail of real text."""
    odds = 1 / np.arange(1, vocabulary)
    drawn = np.random.default_rng(seed).choice(np.arange(1, vocabulary), count, p=odds / odds.sum())
    return " ".join(f"w{index}" for index in drawn.tolist())


def _random(name, like):
    if like.ndim == 1:
        return torch.ones(like.shape, dtype=torch.bfloat16)
    bound = (3 / (1 if "embed" in name else like.shape[-1])) ** 0.5
    seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(like.shape, dtype=torch.bfloat16).uniform_(-bound, bound, generator=seeded)


def write_config(folder, shape, layers):
    """Returns the model, on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        shape.family,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_width,
        vocab_size=shape.vocabulary,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
        dtype="bfloat16",
        **shape.settings,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    return model


def _write_model(folder, shape, layers):
    from transformers import PreTrainedTokenizerFast

    model = write_config(folder, shape, layers)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(shape.vocabulary)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w0").save_pretrained(folder)

    tensors = model.state_dict()
    places = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in tensors}
    for shard in set(places.values()):
        # Every depth links to the same shards.
        common, draft = folder.parent / shard, folder.parent / "draft"
        if not common.exists():
            content = {name: _random(name, like) for name, like in tensors.items() if places[name] == shard}
            save_file(content, draft, {"format": "pt"})
            draft.replace(common)
        (folder / shard).unlink(missing_ok=True)
        (folder / shard).hardlink_to(common)
    size = sum(2 * tensor.numel() for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@dataclass(frozen=True)
class Synthetic:
    """A model and its calibration text. Nothing is written before `make`."""

    work: Path
    shape: str
    layers: int
    samples: int
    length: int
    text_tokens: int | None = None

    @property
    def model(self):
        return self.work / "models" / self.shape / f"{self.layers}-layers"

    @property
    def tokens(self):
        """With room for the windows that a job holds out."""
        return self.text_tokens or (self.samples + 64) * self.length

    @property
    def text(self):
        return self.model.parent / f"{self.tokens}-tokens.txt"

    @property
    def job(self):
        calibration = {"data": str(self.text), "samples": self.samples, "length": self.length}
        return {"model": str(self.model), "calibration": calibration}

    def make(self):
        shape = SHAPES[self.shape]
        if not (self.model / "model.safetensors.index.json").exists():
            _write_model(self.model, shape, self.layers)
        if not self.text.exists():
            self.text.write_text(words(self.tokens, shape.vocabulary))
