"""Packers for packed_checkpoint.py that need only torch, and are quick at the published widths.

They draw codes and scales, and take from their input only its shape and its size.
"""

import torch
from packed_checkpoint import Tensors

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _draw(like: torch.Tensor, group: int, code_size: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes from 1 to 15, and float32 scales."""
    codes = torch.randint(1, 16, like.shape, dtype=torch.uint8, device=like.device)
    spread = 2 ** (torch.rand(len(like), like.shape[1] // group, device=like.device) - 0.5)
    return codes, spread * like.std() / code_size


def _pairs(codes: torch.Tensor) -> torch.Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def _scaled(elements: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (elements.unflatten(1, (scales.shape[1], -1)) * scales.float()[..., None]).flatten(1)


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    return torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)[codes.int()]


def int4(values: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, scales = _draw(values, 32, 4.3)
    stored = {"weight_packed": _pairs(codes).view(torch.int32), "weight_scale": scales.bfloat16()}
    return stored, _scaled(codes.float() - 8, stored["weight_scale"])


def nvfp4(values: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, scales = _draw(values, 16, 3)
    overall = scales.max() / 448 * 2 ** torch.rand((), device=values.device)
    rounded = (scales / overall).to(torch.float8_e4m3fn)
    stored = {"weight": _pairs(codes), "weight_scale": rounded, "weight_scale_2": overall}
    return stored, _scaled(_e2m1(codes), rounded) * overall


def mxfp4(values: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, scales = _draw(values, 32, 3)
    exponents = scales.log2().round()
    stored = {"weight_packed": _pairs(codes), "weight_scale": (exponents + 127).to(torch.uint8)}
    return stored, _scaled(_e2m1(codes), exponents.exp2())


def awq(values: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    def along_rows(codes: torch.Tensor) -> torch.Tensor:
        shuffled = codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return _pairs(shuffled.flatten(1)).view(torch.int32)

    codes, scales = _draw(values, 128, 4.4)
    zeros = torch.randint_like(scales, 7, 10, dtype=torch.uint8)
    stored = {"qweight": along_rows(codes), "qzeros": along_rows(zeros), "scales": scales.half().T}
    return stored, _scaled(codes.float() - zeros.repeat_interleave(128, 1), scales.half())
