"""Which engines will load a job's output, and how much KV cache fits beside it."""

from rankfold.planning.plan import Plan

_CACHE_VALUE_BYTES = 2
# An allowance for an engine's activations, graphs and kernels.
_USABLE = 0.9


def engines(plan: Plan) -> list[str]:
    if not plan.job.is_stock:
        refused = (
            any(member.experts for member in plan.matrices.values()) or plan.checkpoint.blueprint.is_latent
        )
        vllm = "not in vLLM" if refused else "vLLM, with `--trust-remote-code` and on one GPU"
        return ["transformers, with `trust_remote_code`", vllm]
    packed_embedding = any(table.embedding for table in plan.tables)
    other = "`rankfold.load`, but not transformers alone" if packed_embedding else "transformers"
    return ["vLLM, with its own kernels and on any number of GPUs", f"{other}, with compressed-tensors"]


def cache_tokens(plan: Plan, weights: int) -> int | None:
    """Beside `weights` bytes in `cluster.device_memory`. None without that, or without the usual K and V."""
    heads = [group.heads for layout in plan.structure.layouts for group in layout.groups if group.heads]
    if not (heads and plan.job.cluster.device_memory):
        return None
    token = sum(2 * own.kv * own.width * _CACHE_VALUE_BYTES for own in heads)
    return max(0, int(_USABLE * plan.job.cluster.device_memory - weights) // token)
