"""Tiny models in the classes that they are published in: a text model and a vision tower, or quantised experts."""

import torch
import transformers
from safetensors.torch import save_file

from . import tiny

_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 128, "initializer_range": 0.1}
_TEXT |= {"vocab_size": tiny.VOCABULARY, "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {**_VISION, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4}
_DELTA_NET |= {"linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_DELTA_NET |= {"rope_parameters": {**_QWEN_ROPE, "partial_rotary_factor": 0.5}}
IMAGE = tiny.VOCABULARY - 1

# The text model's settings, the tower's, and those of the whole.
_CONFIGS = {
    "qwen3_5": (_DELTA_NET, _QWEN_VISION, {}),
    "qwen3_5_moe": (
        _DELTA_NET
        | {"num_experts": 2, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        _QWEN_VISION,
        {},
    ),
    "qwen3_vl": (
        {"rope_parameters": {**_QWEN_ROPE, "mrope_section": [4, 2, 2]}},
        {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
        {},
    ),
    "gemma3": ({"sliding_window": 14}, _PATCHES, {"mm_tokens_per_image": 4, "image_token_index": IMAGE}),
    "gemma4": (
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 14}
        | {"num_kv_shared_layers": 2, "global_head_dim": 16}
        | {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4},
        {**_VISION, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4, "patch_size": 2},
        {"audio_config": None},
    ),
    "mistral3": ({"model_type": "mistral"}, {**_PATCHES, "model_type": "pixtral"}, {"image_token_index": IMAGE}),
    "llama4": (
        {"intermediate_size_mlp": 32, "num_local_experts": 2, "attention_chunk_size": 16},
        {**_PATCHES, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
        {},
    ),
}
KINDS = list(_CONFIGS)


def config(kind, **text_overrides):
    text, vision, whole = _CONFIGS[kind]
    text = {**_TEXT, **text, **text_overrides}
    vision = vision | ({"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in vision else {})
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision), **whole)


def model(kind, **text_overrides):
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config(kind, **text_overrides))


def is_in_tower(name):
    return any(part in name for part in ("visual", "vision", "multi_modal_projector"))


def save_in_mxfp4(folder, tokenizer=None, **overrides):
    """Save a gpt-oss whose experts are stored as the published ones are, and return the model that it stands for."""
    plain = tiny.language_model("gpt_oss", intermediate_size=32, **overrides)
    tiny.saved(plain, folder, tokenizer)
    tensors = plain.state_dict()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # Of E2M1. A code's highest bit is its sign.
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = tensors.pop(name).mT  # [experts, outputs, 32]: one block of 32 inputs shares a power of two.
        codes = torch.randint(16, weight.shape)
        weight.copy_(torch.cat([magnitudes, -magnitudes])[codes] * 2**-5)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        tensors[f"{name}_scales"] = torch.full((*weight.shape[:2], 1), 127 - 5, dtype=torch.uint8)
    _store_quantized(folder, tensors, plain.config, {"quant_method": "mxfp4"})
    return plain


def save_in_fp8(folder):
    """Save a Llama whose linear layers are stored in FP8, with a scale for each block of 8 by 8 weights."""
    plain = tiny.language_model()
    tiny.saved(plain, folder)
    tensors = {name: each.clone() for name, each in plain.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in tensors[name].shape], 2.0**-8)
        tensors[name] = (tensors[name] * 2**8).to(torch.float8_e4m3fn)
    _store_quantized(folder, tensors, plain.config, {"quant_method": "fp8", "weight_block_size": [8, 8]})


def _store_quantized(folder, tensors, config, quantization):
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    type(config).from_dict(config.to_dict() | {"quantization_config": quantization}).save_pretrained(folder)
