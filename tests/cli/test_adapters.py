"""peft's options from the command line, against stock peft on one row at a time."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import RewardScorer

from .. import commands, online, tiny
from ..commands import ROWS, saved_weights, train

pytestmark = pytest.mark.usefixtures("_no_plots")

LORA, ATTENTION = ["--lora_rank", 2], ["q_proj", "v_proj"]
STEPS = ["--save_steps", 1, "--optim", "sgd", "--learning_rate", 0.3, "--lr_scheduler_type", "constant"]


def config(**options):
    return ["--peft_config", json.dumps(options)]


# The model, the flags, and a part of the name of a tensor that they make train.
ADAPTERS = {
    "dora": ("llama", [*LORA, "--use_dora", "--modules_to_save", "lm_head"], "magnitude"),
    "experts": ("mixtral", [*LORA, "--target_parameters", "experts.down_proj"], "experts"),
    "whole_layers": ("llama", [*LORA, "--modules_to_save", "embed_tokens", "norm"], "embed_tokens"),
    "tied_layers": ("gpt2", config(modules_to_save=["wte"], ensure_weight_tying=True), "wte"),
    "dora_in_a_hybrid": ("qwen3_5_text", [*LORA, "--use_dora"], "linear_attn"),
    "patterns": ("llama", ["--use_rslora", *config(rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 3})], "q_proj"),
    "biases": ("gpt2", config(bias="all"), "ln_f.bias"),
    "pissa": ("llama", config(init_lora_weights="pissa"), "lora_A"),
    "tokens": ("llama", config(trainable_token_indices=[*range(tiny.VOCABULARY)]), "trainable_tokens"),
    "ia3": ("llama", config(peft_type="IA3"), "ia3"),
    "lokr": ("llama", config(peft_type="LOKR", r=2, target_modules=ATTENTION), "lokr"),
    "prefix": ("llama", config(peft_type="PREFIX_TUNING", num_virtual_tokens=3), "prompt_embeddings"),
    "adaption_prompt": ("llama", config(peft_type="ADAPTION_PROMPT", adapter_len=2, adapter_layers=1), "gate"),
}


def stock_models(folder):
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), folder)
    return policy.eval(), AutoModelForCausalLM.from_pretrained("base")


@torch.no_grad()
def log_ratios(policy, reference, prompt, answer):
    ids = torch.tensor([prompt + answer])
    logits = (model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits for model in (reference, policy))
    before, now = (
        cross_entropy(each[0, -len(answer) - 1 : -1], ids[0, len(prompt) :], reduction="none") for each in logits
    )
    return before - now


def evaluated(name):
    return json.loads(Path("out/eval_results.json").read_text())[f"eval_{name}"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "dora" else pytest.mark.exhaustive) for name in ADAPTERS]
)
def test_an_adapter_trains_against_its_base_and_is_saved_for_stock_peft_and_resumed(name):
    kind, flags, tensor = ADAPTERS[name]
    online.base(kind)
    assert train("dpo", *flags, *STEPS, "--eval_data", "dpo.jsonl") == 0
    first, last = saved_weights("out/checkpoint-1"), saved_weights("out")
    assert any(tensor in key and not torch.equal(first[key], last[key]) for key in last)

    models, encode, losses = stock_models("out"), tiny.tokenizer().encode, []
    for row in ROWS["dpo"]:
        answers = ([*encode(row[side]), tiny.EOS] for side in ("chosen", "rejected"))
        chosen, rejected = (log_ratios(*models, encode(row["prompt"]), answer).sum() for answer in answers)
        losses.append(-logsigmoid(0.1 * (chosen - rejected)).item())
    assert evaluated("loss") == pytest.approx(sum(losses) / len(losses), abs=2e-6)
    assert evaluated("loss") != pytest.approx(math.log(2), abs=2e-5)

    assert train("dpo", *flags, *STEPS, "--resume_from_checkpoint", "out/checkpoint-1", output_dir="resumed") == 0
    torch.testing.assert_close(saved_weights("resumed"), last, rtol=0, atol=0)
    assert train("dpo", *flags, *STEPS, "--no_fast_path", output_dir="padded") == 0
    torch.testing.assert_close(saved_weights("padded"), last)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "experts", "whole_layers", "ia3"])
def test_grpo_with_the_adapter_switched_off_trains_as_with_a_copy_of_the_base(name):
    kind, flags, tensor = ADAPTERS[name]
    online.base(kind)
    flags = [*flags, *STEPS, "--max_steps", 3]
    assert train("grpo", *flags, "--beta", 1) == 0
    assert train("grpo", *flags, "--beta", 1, "--ref_model", "base", output_dir="given") == 0
    assert train("grpo", *flags, "--beta", 0, output_dir="free") == 0
    found, free = saved_weights("out"), saved_weights("free")
    torch.testing.assert_close(found, saved_weights("given"))
    assert any(tensor in key and not torch.allclose(found[key], free[key], rtol=0, atol=2e-5) for key in found)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dora", "experts", "ia3"])
def test_a_reward_model_scores_after_loading_as_it_did_in_training(name):
    kind, flags, _ = ADAPTERS[name]
    online.base(kind)
    assert train("reward", *flags, "--eval_data", "reward.jsonl", "--do_predict") == 0
    expected = [row["chosen"] for row in commands.lines(Path("out/generated_predictions.jsonl").read_text())]
    texts = [row["prompt"] + row["chosen"] for row in ROWS["reward"]]
    assert RewardScorer.from_pretrained("out")(texts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.exhaustive
def test_an_adapter_that_averages_over_padding_trains_as_on_padded_batches():
    flags = [*config(peft_type="LILY", r=4, target_modules=ATTENTION), *STEPS]
    assert train("dpo", *flags) == train("dpo", *flags, "--no_fast_path", output_dir="padded") == 0
    torch.testing.assert_close(saved_weights("out"), saved_weights("padded"))


def test_names_that_match_nothing_are_reported(notices):
    flags = ["--target_modules", "q_proj,v_prj", "--modules_to_save", "norm,lm_hed", "--target_parameters", "experts"]
    assert train("sft", *LORA, *flags) == 0
    named = {notice.split()[0]: notice.split()[-1] for notice in notices()}
    assert named == {
        "target_modules": "['v_prj'].",
        "modules_to_save": "['lm_hed'].",
        "target_parameters": "['experts'].",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "ADALORA", "total_step": 2}, "peft_type: ADALORA in peft_config, because that needs a call"),
        ({"init_lora_weights": "eva"}, "init_lora_weights: eva in peft_config, because that needs a pass over"),
        ({"kasa_config": {}}, "kasa_config in peft_config, because that needs a loss"),
        ({"peft_type": "poly"}, "a task id for each row"),
    ],
)
def test_a_method_that_needs_a_training_script_of_its_own_is_refused(options, message, capsys):
    assert train("sft", *config(**options)) == 2
    assert message in capsys.readouterr().err
