"""The device that models are loaded onto."""

import gc


def release() -> None:
    """Give back the memory of whatever is no longer referred to."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
