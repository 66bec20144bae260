"""Which tensors of a quantised checkpoint make up each weight: FP8, MXFP4 and compressed-tensors."""

import math
import re
from typing import Any

from rankfold.errors import InputError
from rankfold.models.dequantise import Quantised
from rankfold.models.tensor_files import DTYPES, FLOATS, Header

_METHODS = ("fp8", "mxfp4", "compressed-tensors")
_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
_FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")
_MXFP4_GROUP = 32
# Of activations and the KV cache, which rankfold leaves in floats.
_OTHER_SCALES = re.compile(r"([._](input|activation)|\.(output|prob|q|k|v|kv))_(scale|zero_point)$")


def _unread(what: str) -> InputError:
    return InputError(
        f"model: it is quantised with {what}, which rankfold does not read. It reads FP8, MXFP4, and "
        "compressed-tensors' integers and FP8; start from the float weights"
    )


def _misfit(key: str, why: str) -> InputError:
    return InputError(f"model: the quantised tensor {key} {why}; fetch the model again")


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The weights' settings in each group of a compressed-tensors config."""
    groups = list((config.get("config_groups") or {}).values())
    for layout in (config.get("format"), *(group.get("format") for group in groups)):
        if layout and layout not in _LAYOUTS:
            raise _unread(f"compressed-tensors' `{layout}`")
    if (layout := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unread(f"compressed-tensors' `{layout}`")
    if (config.get("transform_config") or {}).get("config_groups"):
        raise _unread("compressed-tensors' transforms")
    return [group["weights"] for group in groups if group.get("weights")]


def _sizes(values: list[Any]) -> set[int]:
    return {int(value) for value in values if value is not None and int(value) > 0}


class QuantisedFormat:
    """From a `quantization_config`. Shapes tell which of its schemes a tensor has, so no name is matched."""

    def __init__(self, config: Any) -> None:
        try:
            self.method = config.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in config else None)
            if self.method not in _METHODS:
                raise _unread(f"`{self.method}`" if self.method else "a method that its config does not name")
            schemes = _schemes(config) if self.method == "compressed-tensors" else []
            blocks = [config.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
            self._heights = _sizes([block[0] for block in blocks if block])
            self._widths = _sizes(
                [block[1] for block in blocks if block] + [s.get("group_size") for s in schemes]
            )
            self._bits = _sizes([s.get("num_bits", 8) for s in schemes if s.get("type", "int") == "int"])
            self._symmetric = any(scheme.get("symmetric", True) for scheme in schemes) or not schemes
        except (AttributeError, TypeError, LookupError, ValueError):
            raise InputError("model: the `quantization_config` in its config.json is damaged") from None

    def _block(self, key: str, shape: tuple[int, ...], scales: Header) -> tuple[int, int]:
        """A last block may be partial, so its size cannot be had by division."""
        counts = (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
        fits = len(counts) == len(shape) > 1 and scales.dtype in (*FLOATS, *_EXPONENTS)
        fits = fits and all(count in (1, size) for count, size in zip(counts[:-2], shape, strict=False))
        steps = [
            {min(step, size) for step in (1, size, *stated) if step and -(-size // step) == count}
            for size, count, stated in zip(
                shape[-2:], counts[-2:], (self._heights, self._widths), strict=False
            )
        ]
        if not fits or any(len(own) != 1 for own in steps):
            raise _misfit(
                key, f"of shape {shape} has scales of shape {scales.shape}, which config.json does not give"
            )
        return steps[0].pop(), steps[1].pop()

    def _packed(self, key: str, headers: dict[str, Header]) -> tuple[tuple[int, ...], int]:
        """The shape and the bits of integers that are packed into int32."""
        codes, stated = headers[f"{key}_packed"], headers.get(f"{key}_shape")
        if not stated or stated.shape != (2,) or stated.dtype not in ("I32", "I64"):
            raise _misfit(key, f"lacks {key}_shape")
        m, n = stated.read().tolist()
        bits = [bits for bits in self._bits if bits <= 8 and codes.shape == (m, -(-n * bits // 32))]
        if codes.dtype != "I32" or len(bits) != 1:
            raise _misfit(key, f"of shape {(m, n)} is not packed at a width that config.json gives")
        return (m, n), bits[0]

    def _affine(self, key: str, headers: dict[str, Header], dtype: str) -> Quantised:
        packed = f"{key}_packed" in headers
        keys = {"codes": f"{key}_packed" if packed else key}
        keys["scales"] = f"{key}_scale_inv" if f"{key}_scale_inv" in headers else f"{key}_scale"
        if keys["scales"] not in headers:
            raise _misfit(key, "lacks its scales")
        shape, bits = self._packed(key, headers) if packed else (headers[key].shape, None)
        grid = headers[keys["scales"]].shape
        block = self._block(key, shape, headers[keys["scales"]])
        if zeros := headers.get(f"{key}_zero_point"):
            keys["zeros"] = f"{key}_zero_point"
            wanted = (-(-grid[0] * bits // 32), *grid[1:]) if bits and zeros.dtype == "I32" and grid else grid
            if zeros.shape != wanted or zeros.dtype not in DTYPES:
                raise _misfit(key, "has zero points that do not fit its scales")
        elif not self._symmetric:
            raise _misfit(key, "lacks its zero points")
        # GPTQ may form its groups of columns in another order. Negative numbers say that it did not.
        if (order := headers.get(f"{key}_g_idx")) and (groups := order.read()).min() >= 0:
            keys["groups"] = f"{key}_g_idx"
            if groups.shape != shape[-1:] or groups.max() >= -(-shape[-1] // block[1]):
                raise _misfit(key, "has a g_idx that does not fit its scales")
        return _quantised(dtype, shape, keys, headers, matrices=shape, block=block, bits=bits)

    def _mxfp4(self, key: str, headers: dict[str, Header], dtype: str) -> Quantised:
        """Stored as [experts, outputs, groups, 16 bytes], and used as [experts, inputs, outputs]."""
        keys = {"codes": f"{key}_blocks", "scales": f"{key}_scales"}
        codes, scales = (headers.get(own, Header("", ())) for own in keys.values())
        if (codes.dtype, scales.dtype, len(scales.shape), codes.shape) != (
            "U8",
            "U8",
            3,
            (*scales.shape, 16),
        ):
            raise _misfit(key, "does not have the blocks and scales of MXFP4")
        experts, m, n = *scales.shape[:2], scales.shape[2] * _MXFP4_GROUP
        layout = {"matrices": (experts, m, n), "block": (1, _MXFP4_GROUP), "bits": 4, "transposed": True}
        return _quantised(dtype, (experts, n, m), keys, headers, **layout)

    def as_floats(self, headers: dict[str, Header]) -> dict[str, Header]:
        """The headers that the float model would have, in the dtype of the unquantised weights."""
        dtype, weights, used = float_dtype(headers), dict[str, Header](), set[str]()
        codes = (*_FP8, "I8") if self.method == "compressed-tensors" else _FP8
        for stored, header in headers.items():
            if self.method == "mxfp4" and stored.endswith("_blocks"):
                key = stored.removesuffix("_blocks")
                weights[key] = self._mxfp4(key, headers, dtype)
                used |= {stored, f"{key}_scales"}
            elif stored.endswith(".weight_packed") or (
                header.dtype in codes and not stored.endswith("_zero_point")
            ):
                key = stored.removesuffix("_packed")
                weights[key] = self._affine(key, headers, dtype)
                used |= {
                    f"{key}_{part}"
                    for part in ("packed", "scale", "scale_inv", "zero_point", "shape", "g_idx")
                }
        rest = {key: own for key, own in headers.items() if key not in used and not _OTHER_SCALES.search(key)}
        if stray := next((key for key in rest if key.endswith((".weight_scale", ".weight_scale_inv"))), None):
            raise _unread(f"scales such as {stray} beside weights that are neither FP8 nor integers")
        return rest | weights


def _quantised(
    dtype: str, shape: tuple[int, ...], keys: dict[str, str], headers: dict[str, Header], **layout: Any
) -> Quantised:
    stored, nbytes = {key: headers[key] for key in keys.values()}, math.prod(shape) * DTYPES[dtype].itemsize
    return Quantised(dtype, shape, nbytes=nbytes, keys=keys, stored=stored, **layout)


def float_dtype(headers: dict[str, Header]) -> str:
    weights = [own for key, own in headers.items() if key.endswith(".weight") and own.dtype in FLOATS]
    return max(weights, key=lambda own: own.nbytes).dtype if weights else "BF16"
