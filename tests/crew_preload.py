"""What the server that forks a crew's processes imports once for all of them."""

import gc
import os

import architectures  # noqa: F401
import crew  # noqa: F401
import torch._dynamo  # noqa: F401

if os.environ["CREW_DEVICE"] == "sim":
    import simdevice.accelerator  # noqa: F401
gc.freeze()
