"""transformers' module as one of our models. It sees a step as a single sequence, with each token's own position."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AttentionInterface
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_outputs import MoeModelOutputWithPast

from disagg.config.errors import DisaggError
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Layer
from disagg.models.interface import Model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import Config
from disagg.models.transformers.replacements import Replacement, load_children
from disagg.models.transformers.trace import make_module, refuse, trace_attention

_PAGED = "disagg_paged"  # transformers makes no mask for an attention that has no mask function


class TransformersModel(Model):
    def __init__(self, config: Config, build: Builder) -> None:
        calls = trace_attention(config, build.weights.dtype)
        if build.kv_format == "kvarn4" and any(call.soft_cap for call in calls):
            raise DisaggError(
                "--kv-cache-dtype kvarn4 is not supported for attention with soft-capping: give fp8 or auto"
            )
        layout = build.layout("gqa", len(calls), calls[0].kv_heads, calls[0].head_dim)
        self.config, self.kernels, self.ranks = config, build.kernels, build.tp_group
        self.heads, self.windows = build.query_heads(calls[0].query_heads, layout.heads), [c.window for c in calls]
        self.attention = AttentionShape(layout, len(self.heads), frozenset(self.windows))
        self.module = module = _without_weights(config, build.weights.dtype)
        if set(module.children()) != {module.base_model, module.get_output_embeddings()}:
            refuse(config, "it has more than a linear layer after its last block")
        build.weights.rename(_renaming(module))
        self._load_vocabulary(build)
        # Sharding a projection must not cut a head in two.
        plan = (config.base_model_tp_plan or {}) if layout.heads % self.ranks.size == 0 else {}
        prefix = f"{module.base_model_prefix}."
        load_children(module.base_model, prefix, build, {prefix + name: style for name, style in plan.items()})
        self.head = _head_of(module)

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        token = _step.set(_Step(self, metadata, enumerate(caches)))
        try:
            output = self.module.base_model(tokens[None], position_ids=metadata.positions[None], use_cache=False)
        finally:
            _step.reset(token)  # the metadata would keep its graph alive, to be destroyed during the next capture
        metadata.on_attended()
        return output.last_hidden_state[0]

    def reference_logits(self, tokens: Tensor, after_embedding: Layer = lambda x: x) -> Tensor:
        """One sequence's logits, with transformers' own attention, positions and mask."""
        self.module.config._attn_implementation = "eager"
        try:
            with self.module.get_input_embeddings().register_forward_hook(lambda _, __, x: after_embedding(x)):
                return self.module(tokens[None], use_cache=False).logits[0]
        finally:
            self.module.config._attn_implementation = _PAGED

    def _load_vocabulary(self, build: Builder) -> None:
        """The embedding stays transformers' module, which may scale its rows, so every rank holds all of it."""
        module, weights = self.module, build.weights
        embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
        names = {part: name for name, part in module.named_modules()}
        table = weights.take(f"{names[embedding]}.weight", *embedding.weight.shape)
        embedding.weight, rows = nn.Parameter(table, requires_grad=False), self.ranks.shard(head.out_features)
        if self.config.tie_word_embeddings and not weights.has_layer(names[head]):
            bias = None if head.bias is None else weights.take(f"{names[head]}.bias", rows)
            linear = self.kernels.linear(table[rows.local.start : rows.local.stop], bias)
        else:
            linear = build.linear(head.in_features, {names[head]: rows}, head.bias is not None)
        module.add_module(names[head], Replacement(lambda x: self.ranks.gather_logits(linear(x), rows.total)))


def _without_weights(config: Config, dtype: torch.dtype) -> Any:
    """The module with real buffers, such as RoPE's frequencies, and parameters that have no memory."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return make_module(config, _PAGED, dtype)


def _renaming(module: Any) -> Callable[[str], str]:
    """From the names in published checkpoints to those in the module."""
    rules = [
        rule for rule in get_model_conversion_mapping(module, add_legacy=False) if isinstance(rule, WeightRenaming)
    ]
    return lambda saved: reduce(lambda name, rule: rule.rename_source_key(name)[0], rules, saved)


@dataclass
class _BackboneOutput(MoeModelOutputWithPast):  # type: ignore[misc]
    """It has every field that a language model reads from its backbone's output."""

    cross_attentions: None = None


class _GivenHiddenStates(nn.Module):
    def forward(self, *arguments: Any, inputs_embeds: Any, **options: Any) -> _BackboneOutput:
        return _BackboneOutput(last_hidden_state=inputs_embeds)


def _head_of(module: Any) -> Any:
    """The language model without its backbone, since a family may scale or cap the logits of its linear layer."""
    bare = copy(module)
    bare._modules = module._modules | {module.base_model_prefix: _GivenHiddenStates()}
    return lambda hidden: bare(inputs_embeds=hidden[None]).logits[0]


@dataclass(frozen=True)
class _Step:
    model: TransformersModel
    metadata: AttentionMetadata
    caches: Iterator[tuple[int, Tensor]]


_step: ContextVar[_Step] = ContextVar("step")


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """The inputs are `[1, head, token, head_dim]`, with either this rank's heads or all of them."""
    step = _step.get()
    model, (layer, cache), head_dim = step.model, next(step.caches), q.shape[3]
    if layer:  # only by now has the previous layer's all-reduce been launched
        step.metadata.on_attended()
    metadata, heads, kv_heads = step.metadata.of_layer(layer), model.heads.local, model.attention.layout.own_heads
    if has_all_heads := q.shape[1] > len(heads):
        q, k, v = q[:, heads.start : heads.stop], *(each[:, kv_heads.start : kv_heads.stop] for each in (k, v))
    q = model.kernels.write_kv(torch.cat([each[0].transpose(0, 1) for each in (q, k, v)], dim=1), cache, metadata)
    scale, soft_cap = options.get("scaling") or head_dim**-0.5, options.get("softcap") or 0.0
    out = model.kernels.attend(q, cache, metadata, scale, model.windows[layer], soft_cap=soft_cap)
    if has_all_heads:
        out = model.ranks.all_gather_columns(out.flatten(1), model.heads.total * head_dim)
    return out.view(1, len(q), -1, head_dim), None


AttentionInterface.register(_PAGED, _attend)
