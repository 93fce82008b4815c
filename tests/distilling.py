"""Students, teachers, and their divergence from all the logits of one row at a time."""

import torch
import transformers

from hf_rlhf_trainers import DistillationArguments, DistillationTrainer

from . import online, tiny

WIDER = {"llama": {"hidden_size": 48}, "gpt2": {"n_embd": 48}, "t5": {"d_model": 48}}


def teacher(kind="llama", seed=1, **config):
    config = tiny.config(kind, **{**WIDER.get(kind, {}), "initializer_range": 0.2, **config})
    torch.manual_seed(seed)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config)


def trainer(student=None, teacher_model=None, rows=None, options=None, trainer_class=DistillationTrainer, **settings):
    settings = {"max_completion_length": 6, "max_grad_norm": 0, "train_sampling_strategy": "sequential", **settings}
    return trainer_class(
        student or online.stopping(tiny.language_model()),
        tiny.arguments(DistillationArguments, **settings),
        train_dataset=rows or tiny.completions(4),
        teacher_model=teacher_model or teacher(),
        **{"processing_class": tiny.tokenizer(), **(options or {})},
    )


def divergence(logits, teacher_logits, beta, temperature=1.0):
    """[tokens] from probabilities in fp64, as the paper writes it."""
    p, q = ((each.double() / temperature).softmax(-1) for each in (logits, teacher_logits.detach()))

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    mixture = beta * q + (1 - beta) * p
    return {0: kl(q, p), 1: kl(p, q)}.get(beta, beta * kl(q, mixture) + (1 - beta) * kl(p, mixture))


def labelled_logits(model, row):
    ids, labels = (torch.tensor([row[name]]) for name in ("input_ids", "labels"))
    if model.config.is_encoder_decoder:
        return model(input_ids=ids, labels=labels).logits[0]
    return model(input_ids=ids).logits[0, -ids.shape[1] : -1][labels[0, 1:] != -100]


def divergences(student, teacher_model, rows, beta=1.0, temperature=1.0):
    """One for each labelled token of these tokenised rows."""
    logits = (torch.cat([labelled_logits(each.eval(), row) for row in rows]) for each in (student, teacher_model))
    return divergence(*logits, beta, temperature)
