"""Made-up steps that compile every kernel and reach the memory's peak before anything is served."""

from disagg.engine.runner import Runner
from disagg.engine.sequence import Chunk, Sequence, Step
from disagg.protocol.sampling import MAX_LOGPROBS, Job, SamplingParams

# Past this, a longer context costs time but no more memory: attention takes it in bounded pieces.
_DEEPEST_CONTEXT = 32768
_STREAM = 64  # tokens, in which any look-up finds a match

PLAIN = SamplingParams(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, seed=0)
_COSTLIEST = SamplingParams(
    temperature=1.0,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=MAX_LOGPROBS,
    seed=0,
)


def rehearse(runner: Runner) -> None:
    limits, on_gpu = runner.limits, runner.device.type == "cuda"
    # A CPU would take many seconds over a deep context. It is given more headroom instead.
    depth = min(limits.max_len, _DEEPEST_CONTEXT) if on_gpu else 0
    runner.launch(_step(runner, limits.max_tokens, limits.max_seqs, depth, _COSTLIEST)).wait()
    runner.launch(_step(runner, 1, 1, 0, PLAIN)).wait()
    # Tiles are chosen by a step's size, and so are the libraries' kernels.
    tokens = 2
    while on_gpu and tokens < limits.max_tokens:
        runner.launch(_step(runner, tokens, min(tokens // 2, limits.max_seqs), 0, PLAIN)).wait()
        tokens *= 2
    streams = min(limits.max_seqs, limits.max_rows // 2) if limits.longest_run > 1 else 0
    while streams:
        _rehearse_drafts(runner, streams)
        streams = streams // 2 if on_gpu else 0


def _rehearse_drafts(runner: Runner, streams: int) -> None:
    limits, paging = runner.limits, runner.cache.paging
    if (room := min(limits.longest_run - 1, limits.max_rows // streams - 1, limits.max_len - _STREAM - 1)) < 1:
        return
    sequences = [
        Sequence("rehearsal", Job(prompt=[0], output=[0] * _STREAM, params=_COSTLIEST)) for _ in range(streams)
    ]
    for seat, sequence in enumerate(sequences):
        sequence.seat, sequence.tail, sequence.blocks = (
            seat,
            [0] * paging.tail,
            [0] * paging.spanning(_STREAM + 1 + room),
        )
    runner.launch([Chunk(sequence, _STREAM - 1, 1, samples=True, fresh=True) for sequence in sequences]).wait()
    runner.launch([Chunk(sequence, _STREAM, 1, samples=True, fresh=False, room=room) for sequence in sequences]).wait()


def _step(runner: Runner, tokens: int, sequences: int, depth: int, params: SamplingParams) -> Step:
    """As many streams as leave the seats for prompts to spend the rest of `tokens`. All use block 0."""
    longest, paging = runner.limits.max_len - 1, runner.forward.storage.layout.paging
    counts = []
    for seats_left in reversed(range(sequences)):
        counts.append(min(tokens - seats_left, longest))
        tokens -= counts[-1]
    step = []
    for seat, count in enumerate(reversed(counts)):
        start = max(depth - 1 - count, 0) if count > 1 else 0
        sequence = Sequence("rehearsal", Job(prompt=[0] * (start + count), params=params))
        sequence.seat, sequence.tail, sequence.blocks = seat, [0] * paging.tail, [0] * paging.spanning(start + count)
        step.append(Chunk(sequence, start, count, samples=True, fresh=True))
    return step
