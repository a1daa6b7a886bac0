"""The kernels behind ``SyncBatchNorm``, which torch has only for GPUs. They leave out the channels-last forms."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _kernel(function):
    _library.impl(function.__name__, function, "PrivateUse1")


def _over_channels(vector, like):
    return vector.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(tensor):
    return [0, *range(2, tensor.dim())]


@_kernel
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x, _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.data.lerp_(mean, momentum)
    running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    return (x - _over_channels(mean, x)) * _over_channels(inverse * weight, x) + _over_channels(bias, x)


@_kernel
def batch_norm_backward_reduce(gradient, x, mean, inverse, weight, *needed):
    plain, centred = gradient.sum(_other_dims(x)), (gradient * (x - _over_channels(mean, x))).sum(_other_dims(x))
    return plain, centred, centred * inverse, plain.clone()


@_kernel
def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, plain, centred, counts):
    mean, inverse, weight, plain, centred = (_over_channels(v, x) for v in (mean, inverse, weight, plain, centred))
    return (gradient - (plain + (x - mean) * inverse**2 * centred) / counts.sum()) * inverse * weight
