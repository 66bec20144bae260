"""Which MLPs may lose channels."""

import pytest
from support.tiny import save_model

from rankfold.models.blueprint import Blueprint
from rankfold.models.structure import find_structure

SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# family: its settings, and the first and last projections of each MLP that is found
FAMILIES = {
    "llama": ({}, ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]),
    "phi3": ({}, ["mlp.gate_up_proj", "mlp.down_proj"]),
    "gpt2": ({}, ["mlp.c_fc", "mlp.c_proj"]),
    "opt": ({"ffn_dim": 160, "word_embed_proj_dim": 64}, ["fc1", "fc2"]),
    "qwen2_moe": (
        SHARED | {"shared_expert_intermediate_size": 96},
        [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")],
        ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    ),
    "bitnet": ({},),  # it norms all channels together
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_mlp_is_found_where_its_channels_are_independent(tmp_path, family):
    config, *expected = FAMILIES[family]
    layout = find_structure(Blueprint.read(save_model(tmp_path, family, **config), False)).layouts[0]
    assert [[member.name for member in mlp.members] for mlp in layout.mlps] == expected
