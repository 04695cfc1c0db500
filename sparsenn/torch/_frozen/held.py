"""A frozen weight's values, which PyTorch reads as a tensor and the model runtime as a `Weight`."""

import torch
from torch import Tensor

from ..._model.weights import Weight
from ..._model.workspace import planning
from .session import current


class Held:
    """The storage of one frozen weight. It lets the tensor go once the runtime has it, unless PyTorch reads it too."""

    def __init__(self, tensor: Tensor, *, keeps_float32: bool) -> None:
        self._keeps_float32 = keeps_float32  # a tied embedding table must keep its values when the layer is rounded
        self._tensor: Tensor | None = tensor
        self._weight: Weight | None = None
        self._dtype = tensor.dtype
        self._shape = tensor.shape
        self._strides = tensor.stride()

    @property
    def weight(self) -> Weight:
        """The values in float32, which holds 16-bit floats exactly."""
        with planning.lock:
            if self._weight is None:
                assert self._tensor is not None
                self._weight = Weight(self._tensor.float().numpy())
                if self._keeps_float32:
                    self._weight.values(keep=True)
                else:
                    self._tensor = None
            return self._weight

    def values(self) -> Tensor:
        """Return the values as a tensor. Within a call of the model it is kept, or each call would unpack them."""
        tensor = self._tensor
        if tensor is None:
            assert self._weight is not None
            with torch.inference_mode(False):
                tensor = torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device="cpu")
                tensor.copy_(torch.from_numpy(self._weight.values()))
        if current.session is not None:
            self._tensor = tensor
            self._keeps_float32 |= current.session.precision == "int16"
        return tensor

    def embedded(self, indices: Tensor) -> Tensor | None:
        """Look rows up in a table that is tied to a linear layer. Return None if PyTorch's own call must."""
        if self._tensor is not None or len(self._shape) != 2 or indices.dtype not in (torch.int32, torch.int64):
            return None
        numbers = indices.numpy().reshape(-1)
        if not numbers.size or numbers.min() < 0 or numbers.max() >= self._shape[0]:
            return None
        rows = torch.from_numpy(self.weight.rows(numbers))
        return rows.view(*indices.shape, -1).to(self._dtype, copy=True)
