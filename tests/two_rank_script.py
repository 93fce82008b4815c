"""What `test_two_ranks` runs on each rank, and for comparison in one process."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_rlhf_trainers import RewardArguments, RewardTrainer, SFTArguments, SFTTrainer
from tests import tiny

SCENARIOS = ["reward llama", "reward bloom", "sft llama", "sft lfm2", "sft bloom"]
ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
}


def save_models():
    for scenario in SCENARIOS:
        task, kind = scenario.split()
        tiny.saved((tiny.reward_model if task == "reward" else tiny.language_model)(kind), scenario)


def train(scenario, batch_size, accumulation, deepspeed=None):
    settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    settings |= {"deepspeed": deepspeed, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    if scenario.startswith("reward"):
        args, rows = tiny.arguments(RewardArguments, **settings), tiny.pairs(20)
        trainer_class, model = RewardTrainer, AutoModelForSequenceClassification.from_pretrained(scenario)
    else:
        args = tiny.arguments(SFTArguments, predict_with_generate=True, max_new_tokens=4, **settings)
        trainer_class, model, rows = SFTTrainer, AutoModelForCausalLM.from_pretrained(scenario), tiny.completions(20)
    sharded = all(weight.numel() == 0 for weight in model.parameters())
    trainer = trainer_class(model, args, train_dataset=rows, processing_class=tiny.tokenizer())
    trainer.train()

    result = {"ranks": args.world_size, "sharded": sharded, "fast": trainer.compute_path.fast}
    result["losses"] = tiny.logged(trainer)
    if deepspeed is None:
        trainer.save_predictions(trainer.predict(rows[:3]), f"{scenario} on {args.world_size}.jsonl")
    return result


if __name__ == "__main__":
    if sys.argv[1] == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
        deepspeed.init_distributed("gloo")
    results = {name: train(name, 2, 2, dict(ZERO_3) if sys.argv[1] == "zero3" else None) for name in SCENARIOS}
    Path(f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
