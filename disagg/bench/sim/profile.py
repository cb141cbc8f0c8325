"""A model's measured speed and size on one device, as a file."""

import json
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from disagg.bench.sim.collectives import Links, ModelSizes, collectives_of, nccl_bytes
from disagg.config.errors import DisaggError
from disagg.config.parallelism import Parallelism
from disagg.config.settings import EngineSettings
from disagg.protocol.layout import KVLayout, held_tokens
from disagg.protocol.step_time import StepTime

if TYPE_CHECKING:
    from disagg.engine.startup.build import Loaded

FORMAT_VERSION = 2
_NEW_IN_VERSION_2 = "enable_expert_parallel", "one_rank"  # a profile of plain tensor parallelism stays at version 1

_TIMED_BYTES = 2**28  # for the rate of the host tier
_SHIPPED = files("disagg.bench.sim") / "profiles"
_Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Rate = Annotated[float, msgspec.Meta(gt=0, le=1e15)]


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    model: str
    device: str
    tensor_parallel_size: _Positive
    max_model_len: _Positive
    max_num_seqs: _Positive
    max_num_batched_tokens: _Positive
    capacity_tokens: _Positive
    layouts: tuple[KVLayout, ...]
    step_time: StepTime
    timings: list[tuple[int, int, int, float]]  # that it was fitted to: tokens, context, pairs, seconds
    capacity_states: _Count = 0  # of a hybrid: the recurrent states that its pool holds
    load_rates: dict[str, _Rate] = {}  # bytes a second into the pool: from "host", "disk" and "peer"
    windows: tuple[_Count, ...] = ()  # of its pool's cache groups, with 0 for full attention
    enable_expert_parallel: bool = False
    one_rank: ModelSizes | None = None  # if only the first rank's share of each step was timed, without collectives

    @property
    def shape(self) -> Parallelism:
        return Parallelism(self.tensor_parallel_size, self.layouts[0].context_ranks, self.enable_expert_parallel)

    @property
    def kv_copies(self) -> int:
        """How many ranks hold the same KV."""
        return max(self.layouts[0].ranks_per_head // self.layouts[0].context_ranks, 1)

    def held_share(self, tokens: float) -> float:
        """How much of a prompt's KV is kept. That is all of it, unless some layers keep only a window."""
        return held_tokens(tokens, self.windows, self.layouts[0].block_size) / tokens

    def over(self, links: Links) -> "Profile":
        """The whole worker's profile. If one rank was timed, the collectives are modelled on these links."""
        if self.one_rank is None:
            return self
        collectives = collectives_of(self.shape, self.one_rank, self.layouts[0])
        return msgspec.structs.replace(self, step_time=links.added_to(self.step_time, self.shape, collectives))

    @property
    def worst_error(self) -> float:
        return max(abs(self.step_time.seconds(*work) / seconds - 1) for *work, seconds in self.timings)

    def to_json(self) -> str:
        values = msgspec.to_builtins(self)
        names = [name for name in values if self.version > 1 or name not in _NEW_IN_VERSION_2]
        fields = [f"  {json.dumps(name)}: {json.dumps(values[name])}" for name in names]
        return "{\n" + ",\n".join(fields) + "\n}\n"

    @classmethod
    def load(cls, name: str) -> "Profile":
        """Read the profile in this file, or else the one of this name that ships with the package."""
        shipped = {entry.name.removesuffix(".json"): entry for entry in _SHIPPED.iterdir()}
        source = shipped[name] if name in shipped and not Path(name).is_file() else Path(name)
        try:
            fields = json.loads(source.read_bytes())
            version = fields.get("version") if isinstance(fields, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise DisaggError(f"{name} is a profile of version {version}, from a later release: upgrade disagg")
            profile = msgspec.convert(fields, cls)
        except OSError as error:
            raise DisaggError(
                f"cannot read the profile {name} ({error.strerror}): give a file from `disagg profile`, or one of "
                + ", ".join(sorted(shipped))
            ) from None
        except (ValueError, msgspec.ValidationError) as error:
            raise DisaggError(f"{name} is not a profile ({error}): make one with `disagg profile`") from None
        if not (profile.layouts and profile.step_time.seconds(1)):
            raise DisaggError(f"{name} has no KV layout, or steps that take no time: make it with `disagg profile`")
        if profile.shape.context_ranks < 1 or profile.shape.ranks % profile.shape.context_ranks:
            raise DisaggError(f"{name} has context_ranks that do not divide its ranks: make it with `disagg profile`")
        if held_tokens(profile.max_model_len, profile.windows, profile.layouts[0].block_size) > profile.capacity_tokens:
            raise DisaggError(f"{name} has a max_model_len that its capacity_tokens cannot hold: lower the first")
        return profile

    @classmethod
    def measure(cls, model: str, settings: EngineSettings, one_rank: bool = False) -> "Profile":
        """With `one_rank`, only the first rank runs, on one device."""
        import torch

        from disagg.engine.startup.build import load_model
        from disagg.engine.startup.meters import share_cores
        from disagg.engine.timing import fit
        from disagg.offload.host_memory import HostBlocks

        shape = settings.parallelism
        one_rank = one_rank and shape.ranks > 1
        share_cores(1 if one_rank else shape.ranks)
        loaded, sizes = _load_one_rank(model, settings) if one_rank else (load_model(model, settings), None)
        timings, executor, device = loaded.calibrate(thorough=True), loaded.executor, loaded.executor.runner.device
        storage = executor.runner.storages[0]
        host = HostBlocks(storage, max(_TIMED_BYTES // storage.layout.block_bytes, 1))
        return cls(
            version=FORMAT_VERSION if one_rank or shape != Parallelism(shape.ranks) else 1,
            model=model,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            tensor_parallel_size=settings.tensor_parallel_size,
            max_model_len=min(executor.card.max_model_len, loaded.cache.longest_sequence),
            max_num_seqs=loaded.max_num_seqs,
            max_num_batched_tokens=executor.runner.limits.max_tokens,
            capacity_tokens=loaded.cache.capacity_tokens,
            layouts=executor.identity.layouts,
            step_time=fit(timings),
            timings=[(*work, round(seconds, 7)) for work, seconds in timings],
            capacity_states=loaded.cache.pools[-1].num_blocks if loaded.cache.layout.state_bytes else 0,
            load_rates={"host": round(host.prove() * settings.tensor_parallel_size)},
            windows=loaded.cache.layout.windows,
            enable_expert_parallel=shape.has_whole_experts,
            one_rank=sizes,
        )


def _load_one_rank(model: str, settings: EngineSettings) -> tuple["Loaded", ModelSizes]:
    import torch

    from disagg.engine.startup.build import load_share, pick_devices
    from disagg.models.families import read_config

    if (device := pick_devices(settings.device, 1)[0]).type == "cuda":  # its pool must leave room for NCCL
        share = nccl_bytes(settings.parallelism) / torch.cuda.get_device_properties(device).total_memory
        settings = settings.model_copy(update={"gpu_memory_utilization": settings.gpu_memory_utilization - share})
    loaded, values = load_share(model, settings), read_config(model, settings).values
    sizes = ModelSizes(
        layers=values.num_hidden_layers,
        hidden_size=values.hidden_size,
        query_heads=values.num_attention_heads,
        vocab_size=values.vocab_size,
    )
    return loaded, sizes
