"""`eagle3`: one Llama block over a token's embedding and a blend of three of the target's hidden states."""

from collections.abc import Iterable

import torch
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.engine.speculation.eagle_style import Autoregressive, EagleStyleModel, as_decoder, tap
from disagg.engine.speculation.proposer import Proposer, Target
from disagg.kernels.interface import AttentionMetadata, Layer, Norm
from disagg.models.layers.attention import GroupedAttention
from disagg.models.layers.builder import Builder
from disagg.models.layers.decoder import DecoderLayer
from disagg.models.llama import Llama
from disagg.models.loader.config import Config

_UNSUPPORTED = ("norm_before_fc", "fc_norm", "norm_output")


class Eagle3(Llama, EagleStyleModel):
    def __init__(self, target: Target, config: Config, build: Builder) -> None:
        options, self._target = getattr(config, "eagle_config", None) or {}, as_decoder(target)
        refused = [name for name in _UNSUPPORTED if getattr(config, name, False) or options.get(name)]
        refused += ["latent attention"] * hasattr(config, "kv_lora_rank")
        refused += ["more than one layer"] * (config.num_hidden_layers != 1)
        refused += ["use_aux_hidden_state off"] * (options.get("use_aux_hidden_state") is False)
        if refused:
            raise DisaggError(f"an eagle3 drafter with {', '.join(refused)} is not supported: give another drafter")
        if getattr(config, "target_hidden_size", None) not in (None, self._target.config.hidden_size):
            raise DisaggError("the drafter's target_hidden_size is not the target's: give one that was trained for it")
        super().__init__(config, build)
        key, depth = "eagle_aux_hidden_state_layer_ids", len(self._target.layers)
        self._features = tap(target, getattr(config, key, None) or options.get(key) or [2, depth // 2, depth - 3])
        self._blend = build.linear(self._features.shape[1], {"fc": config.hidden_size})
        self._states = self._features.new_zeros(len(self._features), config.hidden_size)
        self._norm_first = getattr(config, "norm_before_residual", False)

    def make_vocabulary(self) -> tuple[Layer, Layer]:
        """The head may know only the commonest tokens. `d2t` has how far each is from its id in the target."""
        build, width, vocab = self.build, self.config.hidden_size, self.config.vocab_size
        embed, rows = self._target.embed, build.tp_group.shard(vocab)
        if build.weights.has("embed_tokens.weight") or width != self._target.config.hidden_size:
            embed = build.embedding(build.weights.take("embed_tokens.weight", rows, width), rows)
        rows = build.tp_group.shard(known := getattr(self.config, "draft_vocab_size", None) or vocab)
        head = build.head(build.weights.take("lm_head.weight", rows, width), rows)
        ids = torch.arange(known, device=build.weights.device)
        if known < vocab or build.weights.has("d2t"):
            ids += build.weights.take("d2t", known, dtype=torch.int64)
        if not ids.is_meta and (ids.min() < 0 or ids.max() >= vocab):
            raise DisaggError(f"the drafter's d2t leads outside its vocabulary of {vocab} tokens")
        build.weights.ignore("t2d")
        return embed, lambda x: x.new_full((len(x), vocab), -torch.inf).index_copy_(1, ids, head(x))

    def make_layer(self, name: str, layer: int) -> DecoderLayer:
        name = name if self.build.weights.has(f"{name}.hidden_norm.weight") else "midlayer"
        self._hidden_norm = self.make_norm(f"{name}.hidden_norm")
        return super().make_layer(name, layer)

    def make_attention(self, name: str, layer: int, inputs: int = 0) -> GroupedAttention:
        return super().make_attention(name, layer, 2 * self.config.hidden_size)

    def qk_norms(self, name: str) -> tuple[Norm, Norm] | None:
        return self.head_norms(name) if self.build.weights.has(f"{name}.q_norm.weight") else None

    def absorb(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        (block,), (cache,) = self.layers, caches
        self._states[: len(tokens)] = hidden = self._blend(self._features[: len(tokens)])
        block.attention.write(self._join(tokens, hidden)[0], cache, metadata)
        return hidden

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        (block,), (cache,), rms_norm = self.layers, caches, self.build.kernels.rms_norm
        x, residual = self._join(tokens, self._states[metadata.hidden_state_rows])
        x, residual = rms_norm(block.attention(x, cache, metadata), block.mlp_norm, residual)
        x, self._states[: len(x)] = rms_norm(
            self.build.tp_group.all_reduce(block.mlp(x, metadata)), self.norm, residual
        )
        return x

    def _join(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual."""
        rms_norm = self.build.kernels.rms_norm
        normed = rms_norm(hidden, self._hidden_norm)[0]
        x = torch.cat([rms_norm(self.embed(tokens), self.layers[0].attention_norm)[0], normed], dim=1)
        return x, normed if self._norm_first else hidden


def load_eagle3(target: Target) -> Proposer:
    config, build = target.open_drafter()
    model = Eagle3(target, config.values, build)
    return Autoregressive(model, build.kernels, target, target.finish_drafter(config, build))
