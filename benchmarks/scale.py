"""Train a small Llama-shaped model on ten times the rows, and on ten times the batch.

    python benchmarks/scale.py

A cost that grew with the square of a batch's tokens would show as more time for the same rows in larger batches.
"""

import argparse

from measuring import device_name, measure
from synthetic import WORKS, Training

SHAPE = {"model_type": "llama", "vocab_size": 8192, "hidden_size": 128, "intermediate_size": 512}
SHAPE |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}


def main() -> None:
    """Print the time and the peak memory of each size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--batch_size", type=int, default=4)
    options = parser.parse_args()
    sizes = [(options.rows * more, options.batch_size * larger) for more, larger in ((1, 1), (10, 1), (10, 10))]
    print(f"{device_name()}\n\n| Work |", *(f"{rows} rows, batch {batch} |" for rows, batch in sizes))
    print("| --- " * 4 + "|")
    for task in ("sft", "reward"):
        runs = [measure(Training(SHAPE, WORKS[task], "ours", *size), ["__main__"]) for size in sizes]
        print(f"| {task} |", *(f"{run.seconds:.1f} s, {run.peak_gigabytes:.2f} GB |" for run in runs), flush=True)


if __name__ == "__main__":
    main()
