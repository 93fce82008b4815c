"""Save a model of a published shape, with random weights and few layers, for `compare.py --model`.

    python benchmarks/shapes.py qwen3.5 models/qwen3.5

It gets pythia's tokenizer, so that every shape trains on the same tokens.
"""

import argparse
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B's widths.
    "qwen3.5": {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    # About a third of gpt-oss-20b's widths, and 8 of its 32 experts. A CPU cannot train the whole.
    "gpt-oss": {"model_type": "gpt_oss", "hidden_size": 960, "intermediate_size": 960, "num_hidden_layers": 4}
    | {"num_attention_heads": 24, "num_key_value_heads": 3, "num_local_experts": 8},
    # A third of Gemma 4 E2B's widths. As there, four in seven layers reuse keys, and have twice the feed-forward width.
    "gemma4": {"model_type": "gemma4_text", "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 7}
    | {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 3 + ["full_attention"]}
    | {"num_kv_shared_layers": 4, "use_double_wide_mlp": True, "num_attention_heads": 5, "num_key_value_heads": 1}
    | {"head_dim": 128, "global_head_dim": 256, "hidden_size_per_layer_input": 88},
    # A quarter of Nemotron-H-8B's widths.
    "nemotron-h": {"model_type": "nemotron_h", "hidden_size": 1024, "intermediate_size": 5376}
    | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"], "mamba_num_heads": 32, "n_groups": 2}
    | {"num_attention_heads": 8, "num_key_value_heads": 2},
}


def save_shape(shape: str, folder: str) -> None:
    """Write the model and the tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape], **tokens)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    save_shape(**vars(parser.parse_args()))
