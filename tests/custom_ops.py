"""Apart from the tests, which may be imported twice. Registering an op again leaves the first handle dangling."""

import torch


@torch.library.custom_op("tests::layout_by_flag", mutates_args=())
def layout_by_flag(x: torch.Tensor) -> torch.Tensor:
    """As a convolution's layout depends on whether cuDNN is on."""
    return (
        x.clone()
        if torch.backends.cudnn.enabled
        else torch.empty_like(x.T, memory_format=torch.contiguous_format).T.copy_(x)
    )


layout_by_flag.register_autograd(lambda ctx, gradient: gradient)
