"""Teach a small model to use a calculator, with GRPO.

python examples/train_tool.py --output_dir out/tool    # and any GRPOArguments flag

A model must call a tool now and then before a reward can favour that. So it is first shown answers of which a fifth use
the calculator, while the others are guesses. GRPO then sees only whether the final answer is right.
"""

import random
from dataclasses import dataclass

from transformers import HfArgumentParser
from transformers.utils import get_json_schema

from hf_rlhf_trainers import GRPOArguments, GRPOTrainer, SFTArguments, SFTTrainer

DEFAULTS = {"learning_rate": 5e-6, "lr_scheduler_type": "constant", "max_steps": 16, "per_device_train_batch_size": 32}
DEFAULTS |= {"max_completion_length": 48, "max_tool_calling_iterations": 1, "save_strategy": "no", "logging_steps": 4}
DEFAULTS |= {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True, "per_device_eval_batch_size": 50}


@dataclass
class ScriptArguments:
    """The model, the steps of fine-tuning that come first, and the number of problems to hold out."""

    model: str = "EleutherAI/pythia-70m"
    sft_steps: int = 80
    held_out: int = 100


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: A number.
        b: Another.
    """
    return int(a) * int(b)


def is_right(completions: list[list[dict]], answer: list[int]) -> list[float]:
    """Whether an episode's last message is its problem's answer."""
    return [
        float(turns[-1]["content"].strip() == f"It is {each}.") for turns, each in zip(completions, answer, strict=True)
    ]


def problem(a: int, b: int) -> dict:
    """A row for GRPO."""
    return {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}


def demonstration(a: int, b: int) -> dict:
    """A row for fine-tuning."""
    turns, answer = problem(a, b)["prompt"], random.randrange(100, 10_000)
    if random.random() < 0.2:
        call, answer = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}, a * b
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(answer)}]
    return {
        "messages": [*turns, {"role": "assistant", "content": f"It is {answer}."}],
        "tools": [get_json_schema(multiply)],
    }


def main() -> None:
    """Fine-tune, train, save, and print how often held-out problems were solved along the way."""
    parser = HfArgumentParser((ScriptArguments, GRPOArguments))
    parser.set_defaults(**DEFAULTS)
    script, args = parser.parse_args_into_dataclasses()
    random.seed(args.seed)
    pairs = random.sample([(a, b) for a in range(10, 100) for b in range(10, 100)], 8100)
    held_out, pairs = pairs[: script.held_out], pairs[script.held_out :]

    settings = {
        "max_steps": script.sft_steps,
        "per_device_train_batch_size": 16,
        "learning_rate": 1e-4,
        "use_cpu": args.use_cpu,
    }
    sft_args = SFTArguments(
        f"{args.output_dir}/sft", save_strategy="no", model_init_kwargs={"dtype": "float32"}, **settings
    )
    sft = SFTTrainer(script.model, sft_args, train_dataset=[demonstration(*pair) for pair in pairs[:2000]])
    sft.train()
    sft.save_model()

    trainer = GRPOTrainer(
        sft_args.output_dir,
        args,
        train_dataset=[problem(*pair) for pair in pairs[2000:]],
        eval_dataset=[problem(*pair) for pair in held_out],
        reward_funcs=is_right,
        tools=[multiply],
    )
    trainer.train()
    trainer.save_model()
    for log in trainer.state.log_history if trainer.is_world_process_zero() else ():
        if "eval_reward" in log:
            solved, calls = log["eval_reward"], log["eval_tools/call_frequency"]
            print(f"Step {log['step']:3}: {solved:4.0%} solved, with {calls:.2f} calls each")


if __name__ == "__main__":
    main()
