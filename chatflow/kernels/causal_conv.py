"""A short causal convolution of each channel, over sequences that lie end to end."""

from torch import Tensor
from torch.nn import functional


def causal_conv(x: Tensor, weight: Tensor, firsts: Tensor, windows: Tensor) -> Tensor:
    """`x` is [tokens, channels], and `weight` is [channels, taps].

    The tokens at `firsts` do not follow what lies before them in `x`. Their inputs are `windows`, which is
    [firsts, taps, channels] and ends with the token itself.
    """
    (tokens, channels), taps = x.shape, weight.shape[1]
    image = x.contiguous().view(1, 1, tokens, channels).permute(0, 3, 1, 2)  # with its channels last, so no copy
    output = functional.conv2d(image, weight[:, None, None], padding=(0, taps - 1), groups=channels)
    return output[0, :, 0].T[:tokens].index_copy(0, firsts, conv_of_windows(windows, weight))


def conv_of_windows(windows: Tensor, weight: Tensor) -> Tensor:
    """[tokens, taps, channels] -> [tokens, channels], which is rounded only once."""
    return (windows * weight.T.float().contiguous()).sum(1).to(windows.dtype)
