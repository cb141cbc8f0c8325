"""Build the real H100 binaries of the kernels on any machine, and print the shared memory that each needs."""

import json
import sys

import torch

from disagg.kernels.gpu import hardware
from disagg.kernels.gpu import ops as gpu
from disagg.kernels.interface import AttentionShape, Norm, Rotary, Routing, SamplingTensors
from disagg.kernels.selection import in_format
from disagg.protocol.layout import KVLayout
from tests.support.absent_gpu import compile_only
from tests.support.attention import Sequences
from tests.support.states import RecurrentLayer


def launch_attention(dtype, heads, /, **layout):
    layout = KVLayout(layers=2, dtype=dtype, block_size=128 if layout.get("format") == "kvarn4" else 16, **layout)
    kernels = in_format(gpu, layout.format)
    step = Sequences(AttentionShape(layout, heads, max_verify_tokens=5), kernels, [41, 23], "cpu")
    metadata, norm, rotary = (
        step.advance([1, 20]),
        Norm(step.random(layout.head_dim), 1e-5),
        Rotary(torch.zeros(64, 256)),
    )
    if layout.kind == "gqa":
        qkv = step.random(21, heads + 2 * layout.heads, layout.head_dim)
        kernels.attend(kernels.write_kv(qkv, step.cache, metadata, rotary, (norm, norm)), step.cache, metadata, 1.0)
        if (dtype, layout.head_dim) == ("bfloat16", 128):
            kernels.attend(qkv[:7, :heads].contiguous(), step.cache, step.advance([5, 2]), 1.0)
    else:
        q = step.random(21, heads, 192)
        turned = kernels.write_latent(q[..., 128:], step.random(21, 576), step.cache, metadata, rotary, norm)
        kernels.attend_latent(q[..., :128], turned, step.random(heads, 256, 512), step.cache, metadata, 1.0)


def launch_the_rest(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    gpu.rms_norm(empty(2, 4096), Norm(empty(4096), 1e-5), empty(2, 4096))
    gpu.activate(empty(2, 28672))
    for tokens in (4, 64, 512):
        x = empty(tokens, 2048)
        weights, chosen = gpu.route(x, empty(16, 2048), torch.empty(16), Routing(6, True, 4, 2, 2, True))
        gpu.experts(x, empty(16, 2816, 2048), empty(16, 2048, 1408), weights, chosen, x)
    gpu.copy_rows(*[torch.empty(2, 1024, dtype=torch.int64)] * 3)
    floats, ints = torch.empty(4), torch.empty(4, dtype=torch.int32)
    gpu.sample(empty(2, 128256), SamplingTensors(floats, ints, floats, floats, ints), ints)


def launch_plain():
    for dtype in ("bfloat16", "float32"):
        for head_dim in (128, 256):
            launch_attention(dtype, 32, kind="gqa", heads=8, head_dim=head_dim)
        for heads in (16, 128):
            launch_attention(dtype, heads, kind="mla", heads=1, head_dim=576, rope_head_dim=64)
    launch_the_rest(torch.bfloat16)


def launch_quantized_kv():
    for head_dim in (128, 256):
        for kv_format in ("fp8", "kvarn4"):
            launch_attention("bfloat16", 32, kind="gqa", heads=8, head_dim=head_dim, format=kv_format)
    launch_attention("bfloat16", 16, kind="mla", heads=1, head_dim=576, rope_head_dim=64, format="fp8")


def launch_recurrent():
    layer = RecurrentLayer(16, 3, 128, 128, 4, "bfloat16", "cpu")
    layer.run(gpu, layer.inputs(71), [(1, 1, 0, 0), (70, 70, -1, 1)], 1)
    gpu.gated_norm(
        layer.run(gpu, layer.inputs(5), [(5, 1, 0, 0)], 1), layer.random(5, 6144), Norm(layer.random(128), 1e-6)
    )


if __name__ == "__main__":
    kernels = compile_only("H100")
    hardware.GLUON_RELEASES = ()  # these are the portable kernels
    {"plain": launch_plain, "quantized-kv": launch_quantized_kv, "recurrent": launch_recurrent}[sys.argv[1]]()
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels.values()]))
