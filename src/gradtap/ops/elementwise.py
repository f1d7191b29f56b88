"""A function of the user's, applied to each element where it lies."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gradtap.comm.call import Call
from gradtap.errors import BadValueError
from gradtap.kernels.blocks import in_step
from gradtap.layout.pieces import Piece

# They are in no order, and have both signs and many sizes, so that a function which looks at others shows.
_SAMPLES = (0.3, -2e-3, 7.0, 4e-5, -0.9, 0.02, -30.0, 1e-7, 1.5, -0.06, 6e-4)


class Elementwise:
    """An operation for `Operands.apply`. Make it inside the call, which tries `fn` on made-up values.

    A rank whose `fn` raises later must still take part in the collectives, so the exception waits in `failure`.
    """

    def __init__(self, call: Call, fn: object, others: int, dtype: torch.dtype, device: torch.device) -> None:
        if not callable(fn):
            raise BadValueError(f"apply_() takes a function of tensors, not {type(fn).__name__}.")
        self._fn: Callable[..., object] = fn
        self._dtype = dtype
        self.failure: Exception | None = None
        samples = torch.tensor(_SAMPLES, dtype=dtype, device=device)
        operands = [samples.roll(3 * at) for at in range(1 + others)]
        together = self._result([values.clone() for values in operands]).to(dtype)
        halves = [self._result([values[part].clone() for values in operands]) for part in (slice(4), slice(4, None))]
        if not torch.allclose(together, torch.cat(halves).to(dtype), rtol=1e-4, atol=1e-12, equal_nan=True):
            raise BadValueError(
                "apply_() needs an elementwise function, and this one's result for a value depends on the others or on "
                "chance, and so on how the engine shards. Use transform_ for whole tensors, or add_noise_ for noise."
            )
        call.require_same([f"{value:.4g}" for value in together.tolist()])

    def __call__(self, mine: Piece, *others: Piece | None) -> None:
        if self.failure is not None or not mine.placement.numel:
            return
        try:
            zeros = Piece(mine.tensor.new_zeros(()).expand_as(mine.tensor), mine.placement)
            pieces = [mine, *(other or zeros for other in others)]
            for views in in_step(*(piece.tensor for piece in pieces)):
                target = views[0]
                values = [self._unscaled(v, piece.scale, target.device) for v, piece in zip(views, pieces, strict=True)]
                result = self._result(values).view(target.shape)
                target.copy_(result if mine.scale == 1 else result.to(self._dtype) * mine.scale)
        except Exception as error:
            self.failure = error

    def _unscaled(self, view: torch.Tensor, scale: float, device: torch.device) -> torch.Tensor:
        """A flat copy, which `fn` may change or keep."""
        copy = view.to(device, self._dtype, copy=True, memory_format=torch.contiguous_format).view(-1)
        return copy if scale == 1 else copy.div_(scale)

    @torch.no_grad()
    def _result(self, values: list[torch.Tensor]) -> torch.Tensor:
        shape = values[0].shape
        result = self._fn(*values)
        if not isinstance(result, torch.Tensor) or result.shape != shape or result.is_complex():
            got = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else repr(result)
            raise BadValueError(
                f"the function for apply_() must return a real tensor with a value for each that it is given. For "
                f"{shape[0]} values it returned {got[:80]}."
            )
        return result.contiguous()
