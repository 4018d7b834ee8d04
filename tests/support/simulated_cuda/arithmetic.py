"""Kernels whose arithmetic on CUDA is not the CPU's. kernels.cpp checks their arguments and passes them CPU tensors."""

import functools
import math

import torch

from tests.support import cuda_adamw

aten = torch.ops.aten
# The registrations last as long as this object.
_kernels = torch.library.Library("aten", "IMPL")
_CUDA_ARITHMETIC = "PrivateUse3"
# TF32 keeps 10 of fp32's 23 bits of mantissa.
_DROPPED_BITS = 13


def _round_to_tf32(matrix):
    bits = matrix.view(torch.int32) + (1 << (_DROPPED_BITS - 1))
    return bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32)


def _multiply(operation, *tensors, **options):
    """Tensor cores take rounded factors and add in fp32. Most CPUs' own fp16 and bf16 products are far slower."""
    *addend, left, right = tensors
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes in ({torch.float16}, {torch.bfloat16}):
        return operation(*(tensor.float() for tensor in tensors), **options).to(left.dtype)
    if dtypes == {torch.float32} and torch.backends.cuda.matmul.allow_tf32:
        left, right = _round_to_tf32(left), _round_to_tf32(right)
    return operation(*addend, left, right, **options)


def _softmax(operation, values, dim, half_to_float):
    """Only CUDA's kernel can turn fp16 into fp32 on the way."""
    return operation(values.float() if half_to_float else values, dim, False)


def _softmax_backward(operation, gradient, output, dim, input_dtype):
    return operation(gradient, output, dim, gradient.dtype).to(input_dtype)


def _attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    """Torch would ask the driver which of its fused kernels suits the card."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -math.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[0]


for _kernel, _names in [
    (_multiply, ["mm", "bmm", "addmm", "baddbmm"]),
    (_softmax, ["_softmax", "_log_softmax"]),
    (_softmax_backward, ["_softmax_backward_data", "_log_softmax_backward_data"]),
]:
    for _name in _names:
        _kernels.impl(_name, functools.partial(_kernel, getattr(aten, _name).default), _CUDA_ARITHMETIC)
for _overload in ("", ".tensor_lr"):
    _kernels.impl(f"_fused_adam_{_overload}", cuda_adamw.fused_adam_, _CUDA_ARITHMETIC)
    _kernels.impl(f"_fused_adamw_{_overload}", cuda_adamw.fused_adamw_, _CUDA_ARITHMETIC)
# This one takes the card's tensors, and autograd follows the operations that it calls.
for _key in ("CUDA", "AutogradCUDA"):
    _kernels.impl("scaled_dot_product_attention", _attention, _key)
