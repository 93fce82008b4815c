"""A small model of any architecture, from its default config, and a count of the projections that it computes."""

from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

LAYERS, VOCABULARY, LARGEST = 4, 256, 40_000_000

# Each size under the names that architectures have for it. Windows and chunks lie past the end of the model's test.
_SIZES = {
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace num_dense_layers",
    2: "num_key_value_heads num_experts_per_tok o_groups linear_num_key_heads moe_k moe_topk num_experts_per_token",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num linear_num_value_heads linear_num_heads",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size "
    "state_size hidden_size_per_layer_input laurel_rank",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank o_lora_rank v_head_dim linear_key_head_dim linear_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim index_n_heads index_topk mamba_chunk_size "
    "chunk_size sliding_window attention_chunk_size attention_window_size window_size floor_scale keep_window_size "
    "block_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    128: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim dff d_inner mamba_d_ssm",
    512: "max_position_embeddings n_positions max_seq_len",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")  # Some leave these unset.
_DEPTHS = ("depth", "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
# What the defaults lack to be the architecture that is published, or to fit together when they are shrunk.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma2": {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 3], "no_rope_layers": [1, 1, 1, 0]},
    "mamba2": {"num_heads": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def small_config(architecture: str, **overrides: Any) -> transformers.PreTrainedConfig:
    """The default config with few and narrow layers, one of each kind, and no dropout."""
    defaults = transformers.AutoConfig.for_model(architecture).to_dict()
    return transformers.AutoConfig.for_model(architecture, **_shrunk(defaults) | _OWN.get(architecture, {}) | overrides)


def small_model(architecture: str, auto_class: Any = transformers.AutoModelForCausalLM, **overrides: Any) -> Any:
    """A model of `small_config`, with weights large enough for a wrong position or mask to show."""
    config = small_config(architecture, **overrides)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > LARGEST:
        raise ValueError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    return auto_class.from_config(config, dtype=torch.float32)


def _shrunk(defaults: dict[str, Any]) -> dict[str, Any]:
    depth = next((defaults[name] for name in _DEPTHS if isinstance(defaults.get(name), int)), None)
    settings: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for name, value in defaults.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and name in (*_SIZE_OF, *_DEPTHS):
            settings[name] = _SIZE_OF.get(name, LAYERS)
        elif value is None and name in _NEEDED:
            settings[name] = _SIZE_OF[name]
        elif isinstance(value, dict) and name.endswith("_config") and "model_type" in value:
            settings[name] = {"model_type": value["model_type"], **_shrunk(value), **_OWN.get(value["model_type"], {})}
        elif is_number and name.startswith("vocab_size"):
            settings[name] = VOCABULARY
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif isinstance(value, list) and len(value) == depth and name != "architectures":
            kinds = [each for at, each in enumerate(value) if each not in value[:at]][:LAYERS]
            settings[name] = [_SIZE_OF[name]] * LAYERS if name in _SIZE_OF else (kinds[:1] * LAYERS + kinds)[-LAYERS:]
    settings |= {name: value for name, value in (("initializer_range", 0.1), ("is_decoder", True)) if name in defaults}
    if "kv_lora_rank" in settings:  # Latent attention has a key for each head, and works out its own widths.
        settings["num_key_value_heads"] = _SIZE_OF["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings


class ProjectionCounter(TorchDispatchMode):
    """Counts the multiplications in products of two matrices. Attention and recurrences use batched ones instead."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_", "_grouped_mm"):
            left, right = args[1:3] if name.startswith("add") else args[:2]
            self.total += left.numel() * right.shape[-1]
        return operation(*args, **kwargs or {})
