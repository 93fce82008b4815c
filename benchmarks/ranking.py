"""Time `RewardScorer.rank` against a batched `text-classification` pipeline, on many answers to long prompts.

    python benchmarks/ranking.py rankings.jsonl --questions 4 --answers 16

The file has rows of `prompt` and `responses`. A question with too few answers gets those of later rows as well.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import transformers
from measuring import Job, device_name, measure, median_seconds, peak_gigabytes, timing

from hf_rlhf_trainers import RewardScorer

Questions = list[tuple[str, list[str]]]


def read_questions(path: Path, count: int, answers: int) -> Questions:
    """The first `count` prompts, each with as many different `answers`."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    pools = (dict.fromkeys(answer for row in rows[start:] for answer in row["responses"]) for start in range(count))
    return [(row["prompt"], list(pool)[:answers]) for row, pool in zip(rows, pools, strict=False)]


def load(name: str) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    """A classifier in fp32. A new head costs what a trained one does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # Or the stock classifier would not read the last token.
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(tokenizer.eos_token_id + 1)
    options = {"num_labels": 1, "dtype": torch.float32, "pad_token_id": tokenizer.pad_token_id, "use_cache": False}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def ours(name: str, questions: Questions, _output_dir: str) -> Job:
    """A call of `rank` for each question, with our test of the model."""
    model, tokenizer = load(name)

    def scores() -> list[float]:
        scorer = RewardScorer(model, tokenizer)
        rankings = (sorted(scorer.rank(*question), key=lambda each: each["index"]) for question in questions)
        return [each["score"] for ranking in rankings for each in ranking]

    return scores


def pipeline(name: str, questions: Questions, batch_size: int, _output_dir: str) -> Job:
    """The pipeline, on texts that end as ours do. A batch has one question, and so little padding."""
    model, tokenizer = load(name)
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=model.device)
    texts = [prompt + answer + tokenizer.eos_token for prompt, answers in questions for answer in answers]
    return lambda: [each["score"] for each in classify(texts, batch_size=batch_size, function_to_apply="none")]


def main() -> None:
    """Print a line for each side."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--questions", type=int, default=4)
    parser.add_argument("--answers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    inputs = (options.model, read_questions(options.data, options.questions, options.answers))
    sides = {"rank": partial(ours, *inputs), "pipeline": partial(pipeline, *inputs, options.answers)}
    sides["pipeline, row by row"] = partial(pipeline, *inputs, 1)
    imports = ["hf_rlhf_trainers.models.scorer", "transformers.pipelines"]
    rounds = [[measure(build, imports) for build in sides.values()] for _ in range(options.repeats)]
    runs = dict(zip(sides, zip(*rounds, strict=True), strict=True))

    print(f"{options.questions} questions with {options.answers} answers each, on {device_name()}")
    found = torch.tensor(runs["rank"][0].results)
    for name, own in runs.items():
        ratio = median_seconds(own) / median_seconds(runs["rank"])
        gap = (torch.tensor(own[0].results) - found).abs().max() / found.std()
        print(
            f"{name:22}{timing(own):24}{ratio:6.2f}x {peak_gigabytes(own):6.2f} GB  scores within {gap:.0e} deviations"
        )


if __name__ == "__main__":
    main()
