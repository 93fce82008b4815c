"""Tiny models, tokenizers and datasets, and the naive computations that the tests compare with."""

import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, PreTrainedTokenizerFast, TrainerCallback

VOCABULARY = 400
PAD, BOS, EOS = 0, 1, 2
WORDS = "the a cat dog bird sat ran flew on over under mat hill tree good bad very not quite today".split()  # noqa: SIM905

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_LLAMA, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DELTA_NET = {**_GROUPED, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
CONFIGS = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {**_LLAMA, "max_position_embeddings": 128},
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.1, "max_position_embeddings": 128},
    "qwen2": {**_GROUPED, "use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1},
    "qwen3": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 14},  # Longer than the rows that the model is tested with.
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "phimoe": {**_GROUPED, "num_local_experts": 4},
    "gpt_oss": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 14},
    "qwen3_5_text": _DELTA_NET,
    "qwen4_text": _DELTA_NET,
    "nemotron_h": {**_GROUPED, "layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8},
    "granite": {**_GROUPED, "logits_scaling": 4.0},
    "gemma2": _GROUPED,
    "gemma3_text": {**_GROUPED, "sliding_window": 14, "final_logit_softcapping": 2.0},
    "llama4_text": {**_GROUPED, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 16},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "jamba": {**_GROUPED, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    | {"mamba_d_state": 4, "use_mamba_kernels": False},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "attention_hidden_size": 32, "intermediate_size": 48},
    "xlstm": {"hidden_size": 128, "num_hidden_layers": 2, "num_heads": 2},
    "recurrent_gemma": {**_GROUPED, "num_hidden_layers": 3, "lru_width": 32},
    "bert": {**_LLAMA, **_NO_DROPOUT, "max_position_embeddings": 128},
    "roberta": {**_LLAMA, **_NO_DROPOUT, "max_position_embeddings": 129},
    "fnet": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "hidden_dropout_prob": 0.0},
    "t5": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4}
    | {"dropout_rate": 0.0, "decoder_start_token_id": PAD},
    "switch_transformers": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_heads": 4, "num_experts": 2}
    | {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": PAD, "expert_capacity": 60},
    "nllb-moe": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    | {"encoder_sparse_step": 1, "decoder_sparse_step": 1, "num_experts": 2, "expert_capacity": 60}
    | {"dropout": 0.0, "attention_dropout": 0.0, "moe_token_dropout": 0.0, "init_std": 0.1}
    | {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
    "big_bird": {**_LLAMA, **_NO_DROPOUT, "block_size": 4, "num_random_blocks": 1},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "dropout": 0.0, "scale_embedding": True},
}
PACKABLE = ["llama", "gpt2", "gpt_neox", "opt", "qwen2", "qwen3", "mistral", "mixtral"]
# One model of each strategy for decoders besides the plain packed one.
STRATEGIES = {"gpt_oss": "packed", "qwen3_5_text": "shared_states", "jamba": "unpacked_mixers"}
STRATEGIES |= {"bloom": "shared_projections"}


def config(kind, **overrides):
    # Large weights, so that a wrong position or mask shows.
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    return AutoConfig.for_model(kind, **{**ids, "initializer_range": 0.1, **CONFIGS[kind], **overrides})


def language_model(kind="llama", **overrides):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config(kind).is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config(kind, **overrides))


def reward_model(kind="llama", **overrides):
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config(kind, **{"num_labels": 1, **overrides}))


def lora(**options):
    from peft import LoraConfig

    # Not the usual zero start, which would hide the adapter from the values and half of it from the gradients.
    return LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False, **options})


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator([f"{word} {word}" for word in [*WORDS, "user", "assistant", "system"]], trainer)
    return backend.to_str()


def tokenizer(frame=None, pad="<pad>", chat_template=CHATML, **options):
    """A byte-level BPE tokenizer. `frame`, such as "<s> $A", is what it puts around a text."""
    backend = Tokenizer.from_str(_trained_tokenizer())
    if frame:
        backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": pad}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **tokens, **options)


def saved(model, folder="base", text_tokenizer=None):
    model.save_pretrained(folder)
    (text_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)


def arguments(arguments_class=transformers.TrainingArguments, output_dir="out", **options):
    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    defaults |= {"learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return arguments_class(output_dir, **{**defaults, "use_cpu": True, "report_to": "none", **options})


def words(generator, fewest, most):
    return "".join(f" {word}" for word in generator.choices(WORDS, k=generator.randint(fewest, most)))


def pairs(count=8, seed=0):
    generator = random.Random(seed)
    parts = ([words(generator, 2, 14), words(generator, 0, 8), words(generator, 0, 8)] for _ in range(count))
    return [{"prompt": prompt, "chosen": a + " good", "rejected": b + " bad"} for prompt, a, b in parts]


def completions(count=8, seed=0):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(count, seed)]


def tokenized(count=8, encoder_decoder=False):
    encode, rows = tokenizer().encode, []
    for row in completions(count):
        prompt, answer = encode(row["prompt"]), [*encode(row["completion"]), EOS]
        ids, labels = (prompt, answer) if encoder_decoder else (prompt + answer, [-100] * len(prompt) + answer)
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return rows


def branching_rows(seed=0):
    """Rows with long and short shared prefixes, a duplicate, a row that is another's prefix, and a stranger."""
    generator = random.Random(seed)
    trunk, a, b, c, d = (generator.choices(range(5, VOCABULARY), k=size) for size in (18, 9, 3, 20, 7))
    return [trunk + a, d, trunk + b, trunk[:2] + c, trunk + a[:4] + b, trunk + a, trunk[:11]]


def random_rows(seed):
    """Three symbols, so that prefixes, duplicates and empty rows all occur."""
    generator = random.Random(seed)
    return [[7], *(generator.choices([7, 8, 300], k=generator.randint(0, 7)) for _ in range(generator.randint(1, 9)))]


def padded(rows, side="right", value=PAD):
    width = max(map(len, rows))

    def fill(row, filler):
        return row + [filler] * (width - len(row)) if side == "right" else [filler] * (width - len(row)) + row

    ids, mask = [fill(row, value) for row in rows], [fill([1] * len(row), 0) for row in rows]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def scores_alone(model, rows):
    """The stock classifier's score for each row on its own."""
    return torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in rows]).float()


def nll_alone(model, ids, labels):
    """One row's summed next-token loss, from all its logits."""
    logits = model(input_ids=torch.tensor([ids])).logits[0, :-1].float()
    return cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return current_gradients(model)


def current_gradients(model):
    trainable = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad.clone() for name, weight in trainable
    }


def relative_error(found, expected):
    assert found.keys() == expected.keys()
    flat_found, flat_expected = (
        torch.cat([each[name].flatten().float() for name in found]) for each in (found, expected)
    )
    assert flat_expected.norm() > 0
    return ((flat_found - flat_expected).norm() / flat_expected.norm()).item()


def approximately(row):
    """A predictions row whose numbers may differ by rounding."""
    import pytest  # `make gpu-check` uses this module without it.

    return {
        key: value if isinstance(value, str) else pytest.approx(value, rel=1e-4, abs=1e-5) for key, value in row.items()
    }


def history(trainer):
    """The logs of the steps, but for what depends on the clock and the process."""
    measured = ("tokens_per_second", "peak_memory_gb")
    return [{key: each[key] for key in each if key not in measured} for each in trainer.state.log_history[:-1]]


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


class SizedStream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


class GradientRecorder(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model=None, **kwargs):
        self.steps.append(current_gradients(model))


class EarliestIsBest(TrainerCallback):
    """Keeps the weights at each evaluation, and adds a metric that is best at the first."""

    def __init__(self):
        self.weights = []

    def on_evaluate(self, args, state, control, model=None, metrics=None, **kwargs):
        self.weights.append(weights(model))
        metrics["eval_earliness"] = -state.global_step
