"""CUDA graphs where there is no GPU."""

from disagg.engine.graphs import Graphs, Hooks, StepKind
from tests.support.devices import ON_GPU


class ReplayedGraphs(Graphs):
    """What was captured is run again, so it sees only what is in the fixed buffers."""

    def __init__(self, stream):
        self._captured, self._sizes = {}, {kind: [] for kind in StepKind}

    def capture(self, size, kind, forward):
        self._captured[size, kind] = forward
        self._sizes[kind].insert(0, size)

    def replay(self, size, kind, on_attended):
        return self._captured[size, kind](Hooks(on_attended))


def replay_graphs(engine, monkeypatch):
    """Make an engine on the Triton kernels pad and overlap its steps, as it does on a GPU."""
    if not ON_GPU:
        monkeypatch.setattr("disagg.engine.forward.Graphs", ReplayedGraphs)
        for forward in engine.runner.forwards:
            forward._capture_stream = "a stream" if forward._pass.attends else None
        engine.runner.capture(warm_up=False)
        engine.executor.overlap = True
