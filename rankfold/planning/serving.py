"""Which engines will load a job's output, and how much KV cache fits beside it."""

import math

from rankfold.methods.sizes import GROUP
from rankfold.planning.plan import Plan

_CACHE_VALUE_BYTES = 2
# An allowance for an engine's activations, graphs and kernels.
_USABLE = 0.9


def runs_in_vllm(plan: Plan) -> bool:
    banks = any(member.experts for member in plan.matrices.values())
    return plan.job.is_stock or not (banks or plan.checkpoint.blueprint.latent_width)


def _gpu_counts(plan: Plan) -> str:
    """Tensor parallelism parts the inputs of a block's last projection, which need whole groups."""
    layouts = plan.structure.layouts
    widths = [group.n for layout in layouts for group in layout.groups if group.closing]
    widths += [mixture.last.n for layout in layouts for mixture in layout.mixtures]
    most = math.gcd(8, *(width // GROUP for width in widths))
    return f"up to {most} GPUs" if most > 1 else "one GPU"


def engines(plan: Plan) -> list[str]:
    if not plan.job.is_stock:
        vllm = "vLLM, with `--trust-remote-code` and on one GPU" if runs_in_vllm(plan) else "not in vLLM"
        return ["transformers, with `trust_remote_code`", vllm]
    packed_embedding = any(table.embedding for table in plan.tables)
    other = "`rankfold.load`, but not transformers alone" if packed_embedding else "transformers"
    return [f"vLLM, with its own kernels and on {_gpu_counts(plan)}", f"{other}, with compressed-tensors"]


def _cached_values(plan: Plan) -> int:
    """For one token, in all layers."""
    blueprint, layouts = plan.checkpoint.blueprint, plan.structure.layouts
    if blueprint.latent_width:
        return len(layouts) * blueprint.latent_width
    heads = [group.heads for layout in layouts for group in layout.groups if group.heads]
    return sum(2 * own.kv * own.width for own in heads)


def cache_tokens(plan: Plan, weights: int) -> int | None:
    """Beside `weights` bytes in `cluster.device_memory`. None without that, or without a known cache."""
    token = _cached_values(plan) * _CACHE_VALUE_BYTES
    if not (token and plan.job.cluster.device_memory):
        return None
    return max(0, int(_USABLE * plan.job.cluster.device_memory - weights) // token)
