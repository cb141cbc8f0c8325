"""Workers as a router sees them, for tests with no processes."""

from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity, WorkerInfo
from disagg.protocol.layout import KVLayout
from disagg.protocol.load import Load
from disagg.router.placement import WorkerView

CARD = ModelCard(source="m", revision=None, vocab_size=9, max_model_len=56, eos_token_ids=(), sampling_defaults={})
LAYOUT = KVLayout(kind="gqa", layers=2, heads=2, width=16, dtype="float32", block_size=16)


def worker_view(name, role, weights="w", **load):
    identity = Identity(model="m", weights=weights, layouts=(LAYOUT,))
    info = WorkerInfo(
        id=name, role=role, pid=1, control_port=1, identity=identity, card=CARD, max_num_batched_tokens=100
    )
    return WorkerView(info, "host", Load(**load))
