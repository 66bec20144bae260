"""Loads checkpoints with vLLM's own config, registry, model classes and weight loader, on a CPU.

vLLM's wheel has no CPU kernels, so torch stands in for attention, RoPE, experts and the integer matmul.
"""

import os
import tempfile

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_DISABLE_COMPILE_CACHE="1")
os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
_SCRATCH = tempfile.TemporaryDirectory()
os.environ["VLLM_CACHE_ROOT"] = _SCRATCH.name

import torch
import torch.nn.functional as F
import vllm.v1.worker.cpu.shm  # noqa: F401  (sets torch up for a CPU)
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm import triton_utils
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as packed_moe,
)
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.workspace import init_workspace_manager


def check_config(cls, config, stock=CpuPlatform.check_and_update_config.__func__):
    """Triton is needed by the model runner, which is not used here."""
    triton_utils.HAS_TRITON = True
    try:
        stock(cls, config)
    finally:
        triton_utils.HAS_TRITON = False


def attend(self, *qkv, **_):
    q, k, v = (x.reshape(x.shape[0], -1, self.head_size).transpose(0, 1)[None] for x in qkv[:3])
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.impl.scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


def unpack(self, layer):
    """From the tensors as vLLM has joined them, at the width that it took from the config."""
    bits, group = self.config.weight_type.size_bits, self.config.group_size
    scales = getattr(layer, self.w_s_name).data
    codes = unpack_from_int32(
        getattr(layer, self.w_q_name).data, bits, (len(scales), group * scales.shape[1])
    )
    zeros = unpack_from_int32(getattr(layer, self.w_zp_name).data, bits, scales.shape, packed_dim=0)
    steps = codes.float() - zeros.repeat_interleave(group, 1)
    layer.unpacked = (steps * scales.float().repeat_interleave(group, 1)).to(scales.dtype)


def run_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    gate, up = torch.einsum("th,tkih->tki", hidden_states, w1[topk_ids]).chunk(2, -1)
    output.copy_(torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, w2[topk_ids], topk_weights))


def _steps(packed, scales, bits):
    """Weights without zero points, for a stack of experts."""
    groups = scales.flatten(0, 1)
    codes = unpack_from_int32(packed.flatten(0, 1), bits, (len(groups), 64 * groups.shape[1]))
    return (codes * groups.repeat_interleave(64, 1)).unflatten(0, scales.shape[:2])


def run_packed_experts(self, layer, x, topk_weights, topk_ids, **_):
    first = _steps(layer.w13_weight_packed, layer.w13_weight_scale, self.num_bits)
    last = _steps(layer.w2_weight_packed, layer.w2_weight_scale, self.num_bits)
    run_experts(self, output := torch.empty_like(x), x, first, last, topk_weights, topk_ids)
    return output


def look_up(ids, packed, scales, hidden, bits):
    """As vLLM's Triton kernel reads it: no code lies across two words, and there is no zero point."""
    shifts = torch.arange(32 // bits) * bits
    codes = ((packed[ids][..., None] >> shifts) & (2**bits - 1)).flatten(1) - 2 ** (bits - 1)
    return codes * scales[ids].repeat_interleave(hidden // scales.shape[1], 1)


compressed_tensors_embedding._dequant_gather_triton = look_up
packed_moe.select_wna16_moe_backend = lambda **_: (None, None)
PackedExperts = packed_moe.CompressedTensorsWNA16MoEMethod
PackedExperts.process_weights_after_loading = lambda self, layer: None
PackedExperts.get_fused_moe_quant_config = lambda self, layer: None
PackedExperts.is_monolithic, PackedExperts.apply = False, run_packed_experts
CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
CPUUnquantizedExperts.apply = run_experts
CpuPlatform.check_and_update_config = classmethod(check_config)
registry._run_in_subprocess = lambda inspect: inspect()  # it would import vLLM again for each model class
Attention.forward = attend
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
CPUWNA16LinearKernel.can_implement = classmethod(lambda cls, config: (True, None))
CPUWNA16LinearKernel.process_weights_after_loading = unpack
CPUWNA16LinearKernel.apply_weights = lambda self, layer, x, bias=None: F.linear(x, layer.unpacked, bias)


class Served:
    def __init__(self, folder, **options):
        defaults = {"enforce_eager": True, "max_model_len": 128, "trust_remote_code": True}
        defaults |= {"dtype": "float32", "distributed_executor_backend": "uni", "skip_tokenizer_init": True}
        self.config = EngineArgs(model=str(folder), **defaults | options).create_engine_config()
        with set_current_vllm_config(self.config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{_SCRATCH.name}/rendezvous", 0, "gloo")
            destroy_model_parallel()  # a mixture of experts needs further groups
            ensure_model_parallel_initialized(1, 1)
            init_workspace_manager(torch.device("cpu"))
            self.model = get_model(vllm_config=self.config)

    @torch.inference_mode()
    def logits(self, tokens):
        """Of one sequence."""
        with set_current_vllm_config(self.config), set_forward_context(None, self.config):
            return self.model.compute_logits(self.model(tokens, torch.arange(len(tokens)))).float()
