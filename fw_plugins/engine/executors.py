"""A search's step as a CUDA graph, which costs one launch in place of hundreds."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from fw_plugins.core.rows import mapped, tensors
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import state_of
from fw_plugins.search.search import Search, State, take_step

# Capturing costs a few steps, so a shape must first have come up this often.
EAGER_STEPS = 4


@dataclass(frozen=True)
class _Graph:
    graph: "torch.cuda.CUDAGraph"
    before: State
    after: State
    calls: int
    passes: int
    kept: list[torch.Tensor]
    """The model's tensors, which the graph goes on reading even if the model drops them."""


class Replay:
    """Steps run eagerly off CUDA, and for a model that a graph would freeze or cannot hold."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # A graph would repeat NumPy's draws, and a compiled model may have graphs of its own.
        self.is_possible = model.device.type == "cuda" and not (
            model.randomised or model.is_compiled
        )
        self._seen: Counter[object] = Counter()
        self._graphs: dict[object, _Graph | None] = {}

    def replayed(self, search: Search[Any], state: State) -> bool:
        """Take one step from a graph, if there is one."""
        graph = self._graph(search, state) if self.is_possible else None
        if graph is None:
            return False
        torch._foreach_copy_(list(tensors(graph.before)), list(tensors(state)))
        graph.graph.replay()
        torch._foreach_copy_(list(tensors(state)), list(tensors(graph.after)))
        self.model.calls += graph.calls
        self.model.passes += graph.passes
        return True

    def _graph(self, search: Search[Any], state: State) -> _Graph | None:
        key = search, state.near.space.norm, *(tensor.shape for tensor in tensors(state))
        self._seen[key] += 1
        if key not in self._graphs and self._seen[key] > EAGER_STEPS:
            self._graphs[key] = self._capture(search, state)
        return self._graphs.get(key)

    def _capture(self, search: Search[Any], state: State) -> _Graph | None:
        model, before = self.model, mapped(torch.clone, state)
        with torch.cuda.device(model.device):
            if not self._never_waits(search, mapped(torch.clone, state)):
                return None
            # The step rebinds some fields, so ``after`` ends up with the graph's outputs.
            after, graph = mapped(lambda tensor: tensor, before), torch.cuda.CUDAGraph()
            # Graphs share memory, since each one's outputs are copied before another runs.
            pool = next((known.graph.pool() for known in self._graphs.values() if known), None)
            calls, passes = model.calls, model.passes
            try:
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    take_step(search, after, model)
            except RuntimeError:
                self.is_possible = False
                return None
            finally:
                calls, passes = model.calls - calls, model.passes - passes
                model.calls, model.passes = model.calls - calls, model.passes - passes
        return _Graph(graph, before, after, calls, passes, state_of(model.module))

    def _never_waits(self, search: Search[Any], state: State) -> bool:
        """A trial step, which also warms up a side stream as capturing requires."""
        mode, stream = torch.cuda.get_sync_debug_mode(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                take_step(search, state, self.model)
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(stream)
        return True
