"""Reward models and critics: a head with one output on any `AutoModel` backbone."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedConfig

from ...checkpoints.folder import is_name
from ...checkpoints.formats import STOCK_HEAD, VALUE_HEAD, find_head, no_head_error
from ...data.batches import TokenBatch, token_mask
from ...distributed.sharding import full_state_dict, has_shards
from ...forward.hooks import exclusively, recording
from ...forward.paths import ComputePath
from ...forward.probe import Findings
from ...forward.readouts.scalar import Values, valued_tokens
from ...forward.router_loss import has_experts, router_losses
from ...forward.runner import ModelRunner
from ...host import on_host, to_device
from ...introspection import final_width, head_names, is_encoder_decoder
from ...packing.padding import at_last_token, in_place_of, padding_last, unpack_rows
from ..normalization import Normalization
from ..options import Loading, Tuning
from ..pretrained import backbone_class, build_model, has_score_layer
from .backbones import copy_of_backbone, live_backbone, open_backbone
from .base import ModelWithHead, refuse_loading_options
from .value import Fp32Linear, new_layers, stored_layers

logger = logging.getLogger(__name__)


class ScoringModel(ModelWithHead):
    """What `RewardModel` and `CriticModel` share, which is all but `forward`.

    Both ways of making one take the keywords of `Loading` and `Tuning`, and pass others, such as
    `attn_implementation` and `device_map`, on to transformers.

    Attributes:
        fast_path: Compute each distinct token once, where that is exact.
        max_tokens_per_forward: Without gradient, a batch that has more tokens runs in several passes.
    """

    max_tokens_per_forward: int | None = None

    def __init__(
        self, backbone: Any, head: nn.Module, value_head_prefix: str = STOCK_HEAD, fast_path: bool = True
    ) -> None:
        super().__init__(backbone, head, value_head_prefix)
        self.config.value_head_prefix, self.config.num_labels = value_head_prefix, 1
        self.fast_path = fast_path
        self._findings: dict[bool, Findings | None] = {}

    @classmethod
    def from_backbone(
        cls, backbone: Any, *, value_head_prefix: str = STOCK_HEAD, fast_path: bool = True, **options: Any
    ) -> Self:
        """Put a new, untrained head on a backbone.

        Args:
            backbone: A Hub name, a folder, a config or a loaded model. Any head that it has is dropped. A loaded
                model's weights are shared and not copied, unless it is a reward model or has a value head.
            value_head_prefix: The name of the head, unless the backbone's config has one.
            fast_path: Skip padding and compute shared prefixes once, if that gives the same results for this model.
            **options: Loading options such as `dtype` and `load_in_4bit`, and adapter options such as `peft_config`.
        """
        tuning = Tuning.take(options)
        if is_name(backbone):
            loading = Loading.parse(options)
            backbone = open_backbone(loading.folder(backbone), loading)
        else:
            refuse_loading_options(backbone, options)
            if isinstance(backbone, PreTrainedConfig):
                backbone = live_backbone(build_model(backbone_class(backbone), backbone, **options))
            else:  # The new head's settings go into the config, where an old head has its own.
                is_scaled = hasattr(getattr(backbone, "config", None), "normalize_reward")
                is_taken = is_scaled or isinstance(backbone, ModelWithHead)
                backbone = copy_of_backbone(backbone) if is_taken else live_backbone(backbone)
        Normalization().store(backbone.config)
        head = new_layers(final_width(backbone.config), bias=False)
        model = cls(backbone, head, getattr(backbone.config, "value_head_prefix", value_head_prefix), fast_path)
        model._mark_head_as_new()
        model._tune(tuning)
        return model

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | nn.Module,
        *,
        value_head_prefix: str = STOCK_HEAD,
        normalize_reward: bool | None = None,
        fast_path: bool = True,
        **options: Any,
    ) -> Self:
        """Load a model with a trained head. If there is no trained head, this raises an error.

        Args:
            source: A Hub name or a folder, saved by this package or another library. A loaded reward model is copied.
            value_head_prefix: The name of the head, unless the saved config has one.
            normalize_reward: Whether to normalise outputs with the saved mean and standard deviation. By default, the
                saved config decides.
            fast_path: Skip padding and compute shared prefixes once, if that gives the same results for this model.
            **options: Loading options such as `dtype` and `load_in_4bit`, and adapter options such as `peft_config`.
        """
        tuning = Tuning.take(options)
        if isinstance(source, nn.Module):
            refuse_loading_options(source, options)
            model = cls(*_copy_reward_model(source, value_head_prefix), fast_path)
        else:
            loading = Loading.parse(options)
            saved = loading.folder(source)
            if (stored := find_head(saved, value_head_prefix)) is None:
                raise no_head_error(saved)
            backbone = open_backbone(saved, loading)
            name = value_head_prefix if stored.name == VALUE_HEAD else stored.name
            model = cls(backbone, stored_layers(stored, final_width(backbone.config)), name, fast_path)
            model.take_settings(saved)
        if normalize_reward is not None:
            Normalization.of(model.config, normalize_reward).store(model.config)
        model._tune(tuning)
        return model

    @property
    def compute_path(self) -> ComputePath:
        """How the model's own `forward` computes a batch. The first use tests the model."""
        return self._runner().tested_path

    def _adapter_added(self) -> None:
        self._findings = {}

    def _runner(self) -> ModelRunner:
        runner = ModelRunner(self, Values())
        runner.wrapped, runner.in_lockstep = self.forward, has_shards(self)  # This model's hooks have already run.
        runner.findings, runner.max_tokens = self._findings.get(self.fast_path), self.max_tokens_per_forward
        if runner.findings is None:
            device = torch.device("cpu") if self.device.type == "meta" else self.device
            if notice := runner.test_model(device, enabled=self.fast_path).notice:
                logger.warning(notice)
            self._findings[self.fast_path] = runner.findings
        return runner

    def _values_as_given(self, input_ids: Tensor, **inputs: Any) -> dict[str, Tensor]:
        states = self.pretrained_model(input_ids=input_ids, **inputs)[0]
        length = inputs.get("decoder_input_ids", input_ids).shape[1]  # Prompt tuning puts its own tokens in front.
        return {"value": self.head(states[:, -length:]).squeeze(-1)}

    def _token_values(
        self, inputs: dict[str, Any], packed_seq_lens: Any, ring_group: ProcessGroup | None, return_output: bool
    ) -> tuple[Tensor, Tensor, Any]:
        """Raw values and the mask of real tokens, both [rows, width], and if asked for the backbone's output."""
        inputs = {name: value for name, value in inputs.items() if value is not None}
        input_ids, attention_mask = inputs.pop("input_ids"), inputs.pop("attention_mask", None)
        if "labels" in inputs:
            raise TypeError(f"{type(self).__name__} computes no loss, so it takes no labels.")
        if input_ids.dim() != 2 or (attention_mask is not None and attention_mask.shape != input_ids.shape):
            raise ValueError("input_ids must be [rows, width], and attention_mask must have the same shape.")
        mask = given = token_mask({"input_ids": input_ids, "attention_mask": attention_mask})
        if packed_seq_lens is not None:
            input_ids, mask, inputs = unpack_rows(input_ids, given, packed_seq_lens, inputs)
        inputs |= {"return_dict": True} if return_output else {}
        batch, runner = TokenBatch({"input_ids": input_ids, "attention_mask": mask, **inputs}), self._runner()
        valued = valued_tokens(batch)
        if ring_group is not None:
            if return_output:
                raise ValueError(
                    "Ring attention needs the fast path, so ring_group cannot be combined with return_output=True."
                )
            runner.enter_ring(ring_group)
        if not return_output:
            return runner.forward(batch, Values()), valued, None

        if runner.tested_path.row_by_row and not mask.all():
            raise ValueError(
                "Padding changes this model's results, so return_output=True needs rows of equal length, without "
                "padding."
            )
        with recording([self.pretrained_model]) as outputs, router_losses(self, has_experts(self)) as losses:
            values = runner.forward(batch, Values(needs_model_output=True))
        output, length = outputs[self.pretrained_model], int(valued.sum(1).max())

        def as_given(states: Tensor) -> Tensor:
            states = in_place_of(valued, states[:, -length:])
            return states if packed_seq_lens is None else in_place_of(given, states[valued.to(states.device)][None])

        output["last_hidden_state"] = as_given(output.last_hidden_state)
        for name in {"hidden_states", "decoder_hidden_states"} & output.keys():
            output[name] = tuple(map(as_given, output[name]))
        if losses:
            output["aux_loss"] = losses[0]
        return values, valued, output

    def _stock_score(self, head: Mapping[str, Tensor]) -> Tensor | None:
        return head["weight"] if head.keys() == {"weight"} and has_score_layer(self.config) else None


class RewardModel(ScoringModel):
    """A backbone with a head that gives each sequence one reward, read at its last token before any padding.

    Create it with `from_backbone` to start a new head, or with `from_pretrained` to load a trained one.
    """

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        packed_seq_lens: Sequence[int] | Tensor | None = None,
        ring_group: ProcessGroup | None = None,
        return_output: bool = False,
        values_only: bool = False,
        **inputs: Any,
    ) -> Any:
        """Score a batch. In evaluation mode, scores are normalised if the config sets `normalize_reward`.

        Args:
            input_ids: [rows, width], padded on either side. With `packed_seq_lens`, the rows concatenated as [1, N].
            attention_mask: The same shape as `input_ids`, and 0 at padding.
            packed_seq_lens: The length of each row, if the rows are concatenated.
            ring_group: A process group for ring attention. Every process in it passes the same batch, computes a slice
                of the tokens, and gets the whole result. Their gradients must be averaged, as DDP does.
            return_output: Also return the backbone's output, whose hidden states line up with `input_ids`.
            values_only: Return only `{"value": [rows, width]}`, the head's raw output at every token.
            **inputs: Other inputs of the backbone.

        Returns:
            The rewards, [rows] in fp32. With `return_output`, a tuple of those and the backbone's output.
        """
        given = {"input_ids": input_ids, "attention_mask": attention_mask, **inputs}
        if values_only:
            return self._values_as_given(**given)
        with exclusively(self):
            values, mask, output = self._token_values(given, packed_seq_lens, ring_group, return_output)
        rewards = at_last_token(values, mask)
        rewards = rewards if self.training else Normalization.of(self.config)(rewards)
        return (rewards, output) if return_output else rewards


class CriticModel(ScoringModel):
    """A backbone with a head that gives a value for each action, that is, each token that the policy generated.

    An action's value is that of the state in which it was chosen, so it is read at the token before it.
    `from_pretrained` can also start a critic from a trained reward model, whose head and normalisation it keeps.
    """

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        num_actions: int | Sequence[int] | Tensor | None = None,
        packed_seq_lens: Sequence[int] | Tensor | None = None,
        ring_group: ProcessGroup | None = None,
        return_output: bool = False,
        values_only: bool = False,
        **inputs: Any,
    ) -> Any:
        """Return the values of a batch's actions. If the config sets `normalize_reward`, that applies in training too.

        The arguments that are not listed here are those of `RewardModel.forward`.

        Args:
            num_actions: How many tokens at the end of a row, not counting padding, are actions: one number, or one for
                each row. By default, all but the first. An encoder-decoder's actions are its `decoder_input_ids` after
                the start token.

        Returns:
            The values, [rows, actions] in fp32, left-aligned and padded with 0. With `return_output`, a tuple of those
                and the backbone's output.
        """
        given = {"input_ids": input_ids, "attention_mask": attention_mask, **inputs}
        if values_only:
            return self._values_as_given(**given)
        if is_encoder_decoder(self) and inputs.get("decoder_input_ids") is None:
            raise ValueError(
                "An encoder-decoder critic takes the prompt as input_ids and actions as decoder_input_ids."
            )
        with exclusively(self):
            values, mask, output = self._token_values(given, packed_seq_lens, ring_group, return_output)
        values = _before_actions(Normalization.of(self.config)(values), mask, num_actions)
        return (values, output) if return_output else values


def _before_actions(values: Tensor, mask: Tensor, num_actions: int | Sequence[int] | Tensor | None) -> Tensor:
    """From `values` [rows, width], those at the tokens before each row's last `num_actions` real ones."""
    lengths = on_host(mask).sum(1)
    counts = lengths - 1 if num_actions is None else on_host(torch.as_tensor(num_actions))
    if counts.is_floating_point() or counts.dim() > 1 or (counts.dim() == 1 and len(counts) != len(mask)):
        raise ValueError(f"num_actions must be one whole number, or one for each of the {len(mask)} rows.")
    counts = counts.expand_as(lengths)
    if ((counts < 0) | (counts >= lengths)).any():
        raise ValueError(
            f"num_actions is {counts.tolist()} for rows of {lengths.tolist()} real tokens. It cannot be negative, and "
            "an action needs a token before it."
        )
    steps = torch.arange(int(counts.max()))
    is_action = steps < counts[:, None]
    places = ((lengths - counts - 1)[:, None] + steps) * is_action
    places, is_action = to_device(places, values.device), to_device(is_action, values.device)
    return padding_last(values, mask).gather(1, places).masked_fill(~is_action, 0)


def _copy_reward_model(model: Any, name: str) -> tuple[Any, nn.Module, str]:
    """The backbone, head and head's name of a live model, with weights of their own."""
    if isinstance(model, ModelWithHead):
        model.check_gives_values()
        layers, name = model.head_layers, model.head_name if isinstance(model, ScoringModel) else name
    elif hasattr(model, "base_model") and head_names(model) == [STOCK_HEAD] and model.config.num_labels == 1:
        live_backbone(model)
        layers = Fp32Linear(model.score.in_features, 1, bias=model.score.bias is not None, dtype=torch.float32)
        layers.load_state_dict(full_state_dict(model.score))
    else:
        raise ValueError(f"{type(model).__name__} has no trained reward head. To start a new one, use from_backbone.")
    return copy_of_backbone(model), copy.deepcopy(layers).requires_grad_(True), name
