import copy
import inspect

import pytest
import torch
from support.random_forms import (
    INT4,
    WIDE,
    assert_same_generation,
    generate,
    int8,
    low_rank,
    mixed,
    padded_prompts,
    pivot,
    relative_error,
    save_compressed,
    tucker,
)
from support.tiny import logits_of, random_tokens
from transformers import AutoModelForCausalLM, Cache, DynamicCache, StaticCache
from transformers.models.llama import modeling_llama

import rankfold
from rankfold.models.runtime import rankfold_attention
from rankfold.models.runtime.rankfold_latents import positions_of, with_positions
from rankfold.models.runtime.rankfold_probe import install_latent_cache

MODES = ("v", "kv")
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, Cache))


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def widths(output):
    """Values per token of each layer's keys and values."""
    layers = cache_of(output).layers
    return [tuple(x.shape[1] * x.shape[3] for x in (layer.keys, layer.values)) for layer in layers]


def check_modes(folder, modes=MODES, runs=({}, {"cache_implementation": "static"}), **loading):
    ordinary = rankfold.load(folder, **loading)
    expected = [generate(ordinary, **options) for options in runs]
    for mode in modes:
        model = rankfold.load(folder, latent_cache=mode, **loading)
        for options, reference in zip(runs, expected, strict=True):
            found = generate(model, **options)
            assert_same_generation(found, reference)
            assert sum(widths(found)[0]) < sum(widths(reference)[0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_compressed(tmp_path_factory.mktemp("latent"), low_rank(), attention_bias=True)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generation_is_unchanged(folder, attention):
    runs = [
        {},
        {"use_cache": True, "num_beams": 3},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "num_beams": 2},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
    ]
    check_modes(folder, runs=runs, attn_implementation=attention)


def test_cached_equals_uncached(folder):
    model = rankfold.load(folder, latent_cache="kv")
    assert_same_generation(generate(model), generate(model, use_cache=False))
    assert torch.equal(logits_of(model), logits_of(rankfold.load(folder)))


@pytest.mark.parametrize(
    "spec",
    [
        pivot(),
        low_rank(left=int8(0), right=int8(1)),
        low_rank(left=INT4, right=INT4),
        low_rank(left=mixed(0, 9), right=mixed(1, 20)),
        tucker(),
        tucker(rank=56),
    ],
    ids=["pivot", "int8", "int4", "mixed", "tucker", "tucker-core"],
)
def test_every_form(spec, tmp_path):
    check_modes(save_compressed(tmp_path, spec, attention_bias=True))


@pytest.mark.parametrize(
    "matrices", [{"left": int8(0), "right": int8(1)}, {"left": INT4, "right": INT4}], ids=["int8", "int4"]
)
def test_bfloat16_kernels(matrices, tmp_path):
    folder = save_compressed(tmp_path, low_rank(64, **matrices), dtype=torch.bfloat16, **WIDE)
    expected, *found = (
        generate(rankfold.load(folder, latent_cache=mode), steps=2).logits[1] for mode in (None, *MODES)
    )
    assert max(relative_error(logits, expected) for logits in found) < 0.03


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", {}),
        ("qwen3", {}),
        ("olmo2", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", WINDOWED | {"attn_logit_softcapping": 0.5}),
        ("gemma3_text", WINDOWED),
        ("cohere", {"use_qk_norm": True}),
        ("granite", {"attention_multiplier": 0.4}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("phi", {"qk_layernorm": True}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_families(family, config, tmp_path):
    loading = {"attn_implementation": "eager"} if family == "gemma2" else {}
    check_modes(save_compressed(tmp_path, low_rank(), family, **config), **loading)


@pytest.mark.parametrize(
    ("spec", "mode", "expected"),
    [
        (low_rank(), "v", (32, 12)),
        (low_rank(), "kv", (12 + 3, 12)),
        (low_rank(30), "kv", (32, 30)),
        (lambda name, rows: pivot()(name, rows) if name == "k_proj" else None, "kv", (12 + 3, 32)),
        (tucker(), "kv", (3, 20)),
        (tucker(rank=56), "kv", (24 + 3, 24)),
    ],
)
def test_cache_size(spec, mode, expected, tmp_path):
    folder = save_compressed(tmp_path, spec)
    found = generate(rankfold.load(folder, latent_cache=mode))
    assert widths(found) == [expected] * 2
    assert_same_generation(found, generate(rankfold.load(folder)))
    for layer in cache_of(found).layers:
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in (layer.keys, layer.values))


def test_latent_that_is_no_smaller_is_not_used(tmp_path):
    with pytest.warns(UserWarning, match="no layer has a smaller latent"):
        model = rankfold.load(save_compressed(tmp_path, low_rank(32)), latent_cache="kv")
    assert cache_of(generate(model)).layers[0].values.shape[1:] == (2, 14, 16)


def test_padding_between_turns(folder):
    prompts = padded_prompts()
    prompts["attention_mask"][0, 4:7] = 0
    expected = generate(rankfold.load(folder), prompts)
    assert_same_generation(generate(rankfold.load(folder, latent_cache="kv"), prompts), expected)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_many_tokens_after_a_filled_cache(folder, static):
    model, tokens = rankfold.load(folder, latent_cache="kv"), random_tokens(2, 30)
    cache = StaticCache(model.config, 40) if static else DynamicCache()
    parts = [model(part, **{cache_keyword(model): cache}).logits for part in tokens.split([6, 20, 3, 1], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), logits_of(model, tokens), atol=2e-4, rtol=0)


def test_keys_expanded_in_chunks(folder, monkeypatch):
    monkeypatch.setattr(rankfold_attention, "_CPU_CHUNK", 1)
    check_modes(folder, modes=["kv"], runs=[{}])


def test_prompt_lookup_crops_the_cache(folder):
    prompts = {"input_ids": random_tokens(1, 4).repeat(1, 3)}
    found = generate(rankfold.load(folder, latent_cache="kv"), prompts, prompt_lookup_num_tokens=3)
    assert torch.equal(found.sequences, generate(rankfold.load(folder), prompts).sequences)


def test_static_cache_of_another_mode_is_refused(folder):
    ordinary, latent = rankfold.load(folder), rankfold.load(folder, latent_cache="v")
    cache = {cache_keyword(ordinary): StaticCache(ordinary.config, 16)}
    with torch.no_grad():
        ordinary(random_tokens(1, 4), **cache)
        with pytest.raises(ValueError, match="another latent_cache mode"):
            latent(random_tokens(1, 1), **cache)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_positions_survive_narrow_floats(dtype):
    positions = torch.tensor([[0, 255, 257, 70_001, 10_000_019, -1]])
    stored = with_positions(torch.zeros(2, 6, 64, dtype=dtype), positions)
    assert torch.equal(positions_of(stored, 64), positions.expand(2, -1))


def test_exported_code_takes_the_keyword(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, latent_cache="kv")
    assert type(model).__module__.startswith("transformers_modules")
    found = generate(model)
    assert widths(found)[0] == (15, 12)
    assert_same_generation(found, generate(rankfold.load(folder)))
    model.save_pretrained(tmp_path / "again")
    assert widths(generate(rankfold.load(tmp_path / "again")))[0] == (32, 32)


def test_copy_is_independent(folder):
    model = rankfold.load(folder, latent_cache="kv")
    twin, expected = copy.deepcopy(model), generate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_generation(generate(twin), expected)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("gpt2", {}, "no attention with key and value projections"),
        ("phi3", {}, "no attention with key and value projections"),
        ("olmo", {"clip_qkv": 50.0}, "changes its values"),
        ("diffllama", {}, "attention function|after caching"),
        ("gpt_oss", WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1}, "s_aux"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_other_kinds_are_refused(family, config, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        rankfold.load(save_compressed(tmp_path, low_rank(), family, **config), latent_cache="v")


def test_rotation_that_follows_the_length_allows_only_values(tmp_path):
    folder = save_compressed(tmp_path, low_rank(), max_position_embeddings=10, **DYNAMIC_ROPE)
    with pytest.raises(ValueError, match='length of the text \\(try "v"\\)'):
        rankfold.load(folder, latent_cache="kv")
    check_modes(folder, modes=["v"], runs=[{}])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda k, v, positions: (k.clamp(-200, 200), v), "does more to its keys"),
        (lambda k, v, positions: (k * (1 + positions[..., None] // 200), v), "does more to its keys"),
        (lambda k, v, positions: (k, v * 1.001), "changes its values"),
    ],
    ids=["clipped", "scaled-when-far", "values-scaled"],
)
def test_lookalike_is_refused_and_left_as_it_was(folder, change, reason):
    model = rankfold.load(folder)

    class Lookalike(modeling_llama.LlamaAttention):
        def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
            cache = kwargs.pop(cache_keyword(model))
            q, k, v = (
                projection(hidden_states).unflatten(-1, (-1, 16)).transpose(1, 2)
                for projection in (self.q_proj, self.k_proj, self.v_proj)
            )
            q, k = modeling_llama.apply_rotary_pos_emb(q, k, *position_embeddings)
            k, v = change(k, v, kwargs["position_ids"][:, None])
            k, v = (k, v) if cache is None else cache.update(k, v, self.layer_idx)
            attend = modeling_llama.ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            heads, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling, **kwargs)
            return self.o_proj(heads.flatten(2)), None

    Lookalike.__module__ = modeling_llama.__name__
    model.model.layers[1].self_attn.__class__ = Lookalike
    with pytest.raises(ValueError, match=f"layers.1.self_attn .* {reason}"):
        install_latent_cache(model, "kv")
    assert widths(generate(model)) == [(32, 32)] * 2


def test_unknown_mode(folder):
    with pytest.raises(ValueError, match='"v", "kv" or None'):
        rankfold.load(folder, latent_cache="k")
