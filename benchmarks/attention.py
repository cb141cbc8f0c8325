"""One layer of attention beside FlashInfer: `python -m benchmarks.attention`."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.measure import print_header, print_row, require_same, seconds_in_turn
from disagg.kernels.gpu import ops as gpu
from disagg.kernels.gpu.attention.mla import decode_latent
from disagg.kernels.interface import AttentionShape
from disagg.protocol.layout import KVLayout
from tests.support.attention import PagedStep

LLAMA = AttentionShape(KVLayout(kind="gqa", layers=32, heads=8, head_dim=128, dtype="bfloat16", block_size=16), 32)
LATENT = KVLayout(kind="mla", layers=27, heads=1, head_dim=576, rope_head_dim=64, dtype="bfloat16", block_size=16)
ROTATED_LAYERS = 8  # each call reads another layer, so that none finds its KV in the L2 cache


def decoding(*lengths: int) -> list[tuple[int, int]]:
    return [(length - 1, 1) for length in lengths]


CASES = {
    "decode 1 x 8k": (LLAMA, decoding(8192)),
    "decode 8 x 8k": (LLAMA, decoding(8192) * 8),
    "decode 64 x 2k": (LLAMA, decoding(2048) * 64),
    "decode 256 x 1k": (LLAMA, decoding(1024) * 256),
    "ragged decode, 32k among 63 x 1k": (LLAMA, decoding(*[1024] * 30, 32768, *[1024] * 33)),
    "prefill 8k": (LLAMA, [(0, 8192)]),
    "prefill 2k over 16k": (LLAMA, [(16384, 2048)]),
    "MLA decode 64 x 4k, 16 heads": (AttentionShape(LATENT, 16), decoding(4096) * 64),
    "MLA decode 64 x 4k, 128 heads": (AttentionShape(LATENT, 128), decoding(4096) * 64),
}


@dataclass
class Case:
    step: PagedStep
    q: Tensor
    caches: tuple[Tensor, ...]

    @classmethod
    def make(cls, shape: AttentionShape, spans: list[tuple[int, int]]) -> "Case":
        step = PagedStep(shape, spans, "cuda")
        caches = tuple(cache.normal_() for cache in step.storage.layers[:ROTATED_LAYERS])
        return cls(step, step.random(len(step.slots), shape.query_heads, shape.layout.head_dim), caches)

    @property
    def scale(self) -> float:
        return self.step.shape.layout.head_dim**-0.5

    def ours(self) -> Callable[[Tensor], Tensor]:
        metadata, layout = self.step.metadata(gpu), self.step.shape.layout
        if layout.kind == "gqa":
            return lambda cache: gpu.attend(self.q, cache, metadata, self.scale)
        absorbed, rotary = (part.contiguous() for part in self.q.split([layout.latent_dim, layout.rope_head_dim], -1))
        return lambda cache: decode_latent(absorbed, rotary, cache, metadata, self.scale)

    def theirs(self) -> list[peer.Attention]:
        shape, spans = self.step.shape, self.step.spans
        if shape.layout.kind == "mla":
            return peer.latent_decodes(shape, spans, self.scale)
        return peer.decodes(shape, spans) if spans.num_decodes else [peer.prefill(shape, spans)]

    def seconds(self) -> tuple[float, float]:
        """Ours, and that of the peer's fastest variant."""
        ours, caches = self.ours(), [peer.relayout(cache) for cache in self.caches]
        works = [lambda: [ours(cache) for cache in self.caches]]
        for theirs in self.theirs():
            require_same(ours(self.caches[0]), theirs(self.q, caches[0]))
            works.append(lambda run=theirs: [run(self.q, cache) for cache in caches])
        own, *others = (seconds / len(caches) for seconds in seconds_in_turn(works))
        return own, min(others)


def main() -> None:
    print(torch.cuda.get_device_name())
    print_header("Case", "Ours, us", "FlashInfer, us", "Speed ratio")
    ratios = {}
    for name, arguments in CASES.items():
        ours, theirs = Case.make(*arguments).seconds()
        ratios[name] = theirs / ours
        print_row(name, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ratios[name]:.2f}")
    mean = statistics.geometric_mean(ratio for name, ratio in ratios.items() if name.startswith("decode"))
    print_row("decode, geometric mean", "", "", f"{mean:.2f}")


if __name__ == "__main__":
    main()
