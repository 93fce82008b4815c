"""The options of the trainers that learn from given text."""

from dataclasses import dataclass

from transformers import Seq2SeqTrainingArguments

from ...data.options import PREDICT_TURNS, TRAIN_ON
from .base import BaseArguments, option


@dataclass
class SFTArguments(BaseArguments, Seq2SeqTrainingArguments):
    """`Seq2SeqTrainingArguments` and `BaseArguments` for `SFTTrainer`."""

    train_on: str = option("answers", "Which tokens are learnt.", choices=TRAIN_ON)
    max_new_tokens: int | None = option(None, "The longest prediction under predict_with_generate.")
    predict_turns: str = option("last", "Which assistant turns are predicted.", choices=PREDICT_TURNS)


@dataclass
class ILQLArguments(SFTArguments):
    """`SFTArguments` for `ILQLTrainer`."""

    gamma: float = option(0.99, "The discount for each action.")
    tau: float = option(0.7, "The expectile of Q that V learns: at 0.5 the data's mean action, towards 1 its best.")
    cql_coef: float = option(0.1, "The weight of the loss that keeps the Q values of unseen actions low.")
    awac_coef: float = option(1.0, "The weight of the language model's own loss.")
    awac_beta: float = option(0.0, "How far that loss favours actions with an advantage. At 0 it is imitation.")
    target_update_rate: float = option(0.005, "The share of the way that the targets move after each step.")
    beta: float | None = option(None, "How far generation follows the advantages. By default the model's.")
