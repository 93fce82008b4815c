"""The options of the trainers that learn from given text."""

from dataclasses import dataclass

from transformers import Seq2SeqTrainingArguments

from ...data.options import PREDICT_TURNS, TRAIN_ON
from .base import BaseArguments, option


@dataclass
class SFTArguments(BaseArguments, Seq2SeqTrainingArguments):
    """The options of `SFTTrainer`, which include those of `Seq2SeqTrainingArguments`."""

    train_on: str = option(
        "answers",
        "Which tokens the loss is computed on: the completion or every assistant turn (answers), only the last of "
        "those (last_answer), or every token (all, for decoder-only models).",
        choices=TRAIN_ON,
    )
    max_new_tokens: int | None = option(
        None,
        "The maximum number of tokens to generate for a row with predict_with_generate. If no limit is set here or "
        "in the generation config, a decoder-only model generates up to 256.",
    )
    predict_turns: str = option(
        "last",
        "Which assistant turns of a conversation to generate when predicting: only the last, or all of them, each "
        "from the true messages before it.",
        choices=PREDICT_TURNS,
    )


@dataclass
class ILQLArguments(SFTArguments):
    """The options of `ILQLTrainer`."""

    gamma: float = option(0.99, "The discount factor, applied once for each completion token.")
    tau: float = option(
        0.7,
        "The expectile of Q that the value head learns. At 0.5, V is the mean value of the actions in the data. "
        "Towards 1, it is the value of the best one.",
    )
    cql_coef: float = option(
        0.1, "The weight of the CQL loss, which keeps the Q values of tokens that are not in the data low."
    )
    awac_coef: float = option(
        1.0, "The weight of the AWAC loss, which is the language model's cross-entropy on the completions."
    )
    awac_beta: float = option(
        0.0, "How strongly the AWAC loss favours tokens with a high advantage. At 0, it is plain cross-entropy."
    )
    target_update_rate: float = option(
        0.005,
        "The fraction by which each target head moves towards its Q head after every step. Under DeepSpeed, bf16 "
        "targets are rounded stochastically, so that small updates still add up.",
    )
    beta: float | None = option(
        None,
        "How strongly the heads steer generation: beta * (Q - V) is added to the logits. By default, the value saved "
        "with the model, which is 1 for a new one.",
    )
