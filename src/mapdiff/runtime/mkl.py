"""A workaround for a race in MKL's vector maths (pytorch/pytorch#188792)."""

FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def warm_up_mkl() -> None:
    """Call each function that torch takes from MKL on one element, and so on one thread.

    MKL picks a kernel on the first call. If several threads make that call at once, as in the first batch's
    rotary embedding, one of them can get a low-accuracy kernel. That is the likely cause of two runs whose
    states differed by 4e-5 on a Xeon; the cure is unconfirmed.
    """
    import torch

    for dtype in (torch.float32, torch.float64):
        for name in FUNCTIONS.split():
            getattr(torch, name)(torch.tensor([0.5], dtype=dtype, device="cpu"))
