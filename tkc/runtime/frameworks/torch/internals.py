"""What plain calls use of PyTorch's private interfaces. Each has a slower stand-in, should a release drop it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any


class TorchInternals:
    def __init__(self, torch: Any) -> None:
        self.torch, self.forward_ad = torch, torch.autograd.forward_ad
        self._transforms_are_active = self._find("_are_functorch_transforms_active")
        self._forward_mode_is_enabled = self._find("_is_fwd_grad_enabled")
        self._count_dispatch_modes = self._find("_len_torch_dispatch_stack")
        self._is_jit_tracing = self._find("_is_tracing")
        self._is_legacy_batched = self._find("_functorch.is_legacy_batchedtensor")
        self.below_autograd = self._find("_AutoDispatchBelowAutograd")
        self.profiler = torch.autograd.profiler
        self.profiled_range = self._find("_profiler._RecordFunctionFast") or self.profiler.record_function
        self.stream_on = self._find("_cuda_getCurrentRawStream") or self._public_stream_on

    def _find(self, path: str) -> Any:
        found = self.torch._C
        for name in path.split("."):
            found = getattr(found, name, None)
        return found

    def _public_stream_on(self, ordinal: int) -> int:
        return int(self.torch.cuda.current_stream(ordinal).cuda_stream)

    def _tensors(self, values: Sequence[Any]) -> list[Any]:
        return [value for value in values if isinstance(value, self.torch.Tensor)]

    def is_transformed(self, values: Sequence[Any]) -> bool:
        """Whether the call is inside a transformation of torch.func."""
        if self._transforms_are_active is not None:
            return bool(self._transforms_are_active())
        return any(self.torch.func.debug_unwrap(tensor) is not tensor for tensor in self._tensors(values))

    def may_have_tangents(self, values: Sequence[Any]) -> bool:
        level = getattr(self.forward_ad, "_current_level", None)
        if level is not None and self._forward_mode_is_enabled is not None:
            return bool(level >= 0 and self._forward_mode_is_enabled())
        return any(self.forward_ad.unpack_dual(one, level=0).tangent is not None for one in self._tensors(values))

    def may_be_in_forward_mode(self) -> bool:
        return getattr(self.forward_ad, "_current_level", 0) >= 0

    def is_intercepted(self) -> bool:
        """Whether a tracer or a dispatch mode is known to be watching."""
        count_modes, is_tracing = self._count_dispatch_modes, self._is_jit_tracing
        return bool((count_modes and count_modes()) or (is_tracing and is_tracing()))

    def may_be_intercepted(self) -> bool:
        """The call then goes through an operator."""
        return self._count_dispatch_modes is None or self._is_jit_tracing is None or self.is_intercepted()

    def is_legacy_batched(self, value: Any) -> bool:
        """Such tensors come from `is_grads_batched` and from `vectorize` in torch.autograd.functional."""
        is_batched = self._is_legacy_batched
        return is_batched is not None and isinstance(value, self.torch.Tensor) and is_batched(value)

    def hide_from_dynamo(self, *functions: Callable[..., Any]) -> None:
        """As torch.compiler.disable, which takes seconds to import and slows every call."""
        with suppress(AttributeError, TypeError):
            frames = self.torch._C._dynamo.eval_frame
            untraced = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            for function in functions:
                frames.set_code_exec_strategy(function.__code__, untraced)
