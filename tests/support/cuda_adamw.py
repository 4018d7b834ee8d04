"""The arithmetic of CUDA's fused Adam and AdamW, on CPU tensors.

It follows `adam_math` in torch's ATen/native/cuda/fused_adam_utils.cuh. That kernel rounds every option to fp32 first,
and decays by `p -= lr * wd * p`. The CPU's takes `1 - beta` and `1 - lr * wd` in float64, and rounds afterwards.
"""

import functools

import numpy as np
import torch


def _fma(factor, values, addend):
    """`factor * values + addend`, rounded once. A product of two fp32 numbers is exact in float64."""
    return torch.add(addend.double(), values.double(), alpha=float(factor)).float()


@torch.no_grad()
def _fused_step(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    max_exp_avg_sqs,
    state_steps,
    *,
    lr,
    beta1,
    beta2,
    weight_decay,
    eps,
    amsgrad,
    maximize,
    grad_scale=None,
    found_inf=None,
    decoupled,
):
    if found_inf is not None and float(found_inf) == 1:
        return
    lr, beta1, beta2, weight_decay, eps = (np.float32(float(each)) for each in (lr, beta1, beta2, weight_decay, eps))
    for index, stored in enumerate(params):
        param, grad = stored.float(), grads[index].float()
        if grad_scale is not None:
            grad = grad / float(grad_scale)
            grads[index].copy_(grad)
        if maximize:
            grad = -grad
        if weight_decay and decoupled:
            param = _fma(-(lr * weight_decay), param, param)
        elif weight_decay:
            grad = _fma(weight_decay, param, grad)
        square = grad * grad
        exp_avg = _fma(beta1, exp_avgs[index], _fma(-beta1, grad, grad))
        exp_avg_sq = _fma(beta2, exp_avg_sqs[index], _fma(-beta2, square, square))
        exp_avgs[index].copy_(exp_avg)
        exp_avg_sqs[index].copy_(exp_avg_sq)
        if amsgrad:
            exp_avg_sq = torch.maximum(max_exp_avg_sqs[index].float(), exp_avg_sq)
            max_exp_avg_sqs[index].copy_(exp_avg_sq)
        step = np.float32(float(state_steps[index]))
        denominator = exp_avg_sq.sqrt() / float(np.sqrt(1 - beta2**step)) + float(eps)
        stored.copy_(param - float(lr / (1 - beta1**step)) * exp_avg / denominator)


# Each takes the arguments of the torch function of the same name.
fused_adamw_ = functools.partial(_fused_step, decoupled=True)
fused_adam_ = functools.partial(_fused_step, decoupled=False)


class AdamW(torch.optim.AdamW):
    """Steps CPU tensors as a GPU would. Nothing is patched, so it can run beside the CPU's own kernel."""

    def __init__(self, params, **options):
        super().__init__(params, **{"fused": True, **options})

    def step(self, closure=None):
        for group in self.param_groups:
            tensors = [[] for _ in range(6)]
            self._init_group(group, *tensors)
            for step in tensors[-1]:
                step += 1
            options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            fused_adamw_(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **options)
