"""What belongs to one generated module. All else is shared by the modules of a process."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..sources import RUNTIME_END, RUNTIME_START


class Module:
    def __init__(
        self,
        namespace: Mapping[str, Any],
        digest: str,
        devices: Sequence[str],
        tuned: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        """`tuned` has the labels of `tkc tune`, by the model of the device."""
        self.tuned = tuned or {}
        self.name, self.digest, self.devices = namespace["__name__"], digest, devices
        self.kernels: dict[str, Any] = {}
        runtime = sys.modules[__name__.removesuffix(".call.module")]
        # After a reload, the namespace also has the name that the module's earlier text gave the runtime.
        self.runtime_aliases = [name for name, value in namespace.items() if value is runtime]
        self.source = self._own_source(namespace)

    def _own_source(self, namespace: Mapping[str, Any]) -> str | None:
        """Without the runtime. Read at import, since the file may be gone by the time that a kernel is pickled."""
        source = namespace.get("__source__")
        if source is None:
            with suppress(AttributeError, ImportError, KeyError, OSError, ValueError):
                source = namespace["__loader__"].get_source(self.name)
        if not source or self.digest not in (names := source[source.rfind(f"\n{RUNTIME_END}\n") :]):
            return None
        kernels = source[: source.find(f"\n{RUNTIME_START}\n")]
        return f"{kernels}\n{RUNTIME_START}\n{names}"

    def require_device(self, device: str) -> None:
        if device.partition(":")[0] not in self.devices:
            raise RuntimeError(
                "this module was generated without the code for this call; run tkc compile with --target all"
            )

    def target(self, device: str) -> Any:
        """The `Target` that plans for this module are made for."""
        from ..plan.targets import target_of

        target = target_of(device)
        target.choices = self.choices_for(target)
        return target

    def choices_for(self, target: Any) -> Any:
        from ..schedule.choices import Choices

        return Choices(self.tuned[target.model]) if target.model in self.tuned else None
