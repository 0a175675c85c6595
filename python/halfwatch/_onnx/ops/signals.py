"""The short-time Fourier transform, which torch has for no narrow dtype."""

import torch
from torch import Tensor

from .table import op


@op("STFT")
def short_time_transform(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    is_complex = x.dim() == 3 and x.shape[-1] == 2
    signal = torch.view_as_complex(x.double().contiguous()) if is_complex else x.double().flatten(1)
    size = len(window) if window is not None else x.shape[1] if length is None else int(length)
    frames = signal.unfold(1, size, int(step))
    spectra = torch.fft.fft(frames if window is None else frames * window)
    spectra = spectra[..., : size // 2 + 1] if onesided else spectra
    return torch.view_as_real(spectra.resolve_conj()).to(x.dtype)
