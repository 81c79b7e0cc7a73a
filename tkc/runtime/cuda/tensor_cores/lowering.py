"""Lowers a nest that has a stage of `stage.py`. What lies around the stage is lowered as in any other nest."""

from __future__ import annotations

from dataclasses import replace

from ...loops.instructions import Routine
from ...lower.nests import NestLowering, Task
from .lower_chains import ChainLowering
from .lower_products import ProductLowering
from .stage import StageInfo, StageMemory


class TensorCoreLowering(NestLowering):
    def routine(self) -> Routine:
        stage = next(node for node in self.nodes if isinstance(node.detail, StageInfo))
        size = StageMemory(stage.args).total_bytes(stage.detail.slots)
        return replace(super().routine(), shared_bytes=size, uses_wgmma=stage.detail.is_wgmma)

    def fill(self, stage: Task) -> None:
        is_chain = any(stage.node.detail.column in store.value.axes for store in stage.node.args)
        (ChainLowering if is_chain else ProductLowering)(
            self.scalars, stage.node, stage.bindings, self.nest.threads
        ).run()
        self.scalars.define(stage.node, stage.bindings, self.build.here("barrier"))
