import pytest
import torch
from peft import PromptTuningConfig

from hf_rlhf_trainers import SFTArguments, SFTTrainer

from .. import tiny

ALPHA, WIDTH = 5.0, 32
SHORT, LONG = list(range(5, 13)), list(range(5, 77))  # One is the other's prefix, yet each gets its own noise.
ROWS = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in (SHORT, LONG)]


def build(kind="llama", settings=None, **options):
    settings = {"learning_rate": 0.0, "train_sampling_strategy": "sequential", **(settings or {})}
    args = tiny.arguments(SFTArguments, **settings)
    return SFTTrainer(tiny.language_model(kind), args, train_dataset=ROWS, eval_dataset=ROWS, **options)


def watch(trainer, kind):
    """Record what the module after the embeddings receives, from now on."""
    assert trainer.compute_path  # The test of the model is not a pass to record.
    after = {
        "llama": "layers.0.input_layernorm",
        "gpt2": "transformer.drop",
        "t5": "encoder.block.0.layer.0.layer_norm",
    }
    name, seen = after.get(kind, "encoder.layernorm_embedding"), []
    module = next(module for path, module in trainer.model.named_modules() if path.endswith(name))
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    return seen


def noise(kind, settings=None, **options):
    """What NEFTune added to the short row, to its padding, and to the long row."""
    inputs = []
    for alpha in (ALPHA, None):
        trainer = build(kind, {**(settings or {}), "neftune_noise_alpha": alpha}, **options)
        if alpha is None:
            trainer.args.fast_path = False
        seen = watch(trainer, kind)
        trainer.train()
        inputs.append(seen[0])
    noisy, clean = inputs[0], inputs[1][:, -len(LONG) :]
    if len(noisy) == 1:
        return noisy[0, : len(SHORT)] - clean[0, : len(SHORT)], torch.zeros(1), noisy[0, len(SHORT) :] - clean[1]
    added = noisy[:, -len(LONG) :] - clean
    return added[0, : len(SHORT)], added[0, len(SHORT) :], added[1]


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"fast_path": False}, {}),
        ("llama", {"gradient_checkpointing": True}, {"peft_config": tiny.lora()}),
        ("llama", {}, {"peft_config": tiny.lora(modules_to_save=["embed_tokens"])}),
        ("gpt2", {}, {"peft_config": PromptTuningConfig(num_virtual_tokens=3)}),
        ("t5", {}, {}),
        ("t5", {}, {"peft_config": tiny.lora()}),
        ("t5", {}, {"peft_config": PromptTuningConfig(num_virtual_tokens=3, num_transformer_submodules=1)}),
        ("bart", {}, {}),  # Its embeddings are scaled, so losing the scale would show as a far larger difference.
    ],
)
def test_the_bound_is_that_of_the_rows_own_length(kind, settings, options):
    short, padding, long = noise(kind, settings, **options)
    assert padding.abs().max() == 0
    for added, length in ((short, len(SHORT)), (long, len(LONG))):
        bound = ALPHA / (length * WIDTH) ** 0.5
        assert 0.95 * bound < added.abs().max() <= bound + 1e-5
        assert added.std() == pytest.approx(bound / 3**0.5, rel=0.1)


def test_noise_keeps_the_fast_path_and_the_keyword_equals_the_argument():
    losses = []
    for settings, options in (({"neftune_noise_alpha": ALPHA}, {}), ({}, {"neftune_noise_alpha": ALPHA}), ({}, {})):
        trainer = build("llama", settings, **options)
        losses.append(trainer.train().training_loss)
        assert trainer.compute_path.fast
    assert losses[0] == losses[1] != losses[2]


def test_evaluation_and_generation_during_training_have_no_noise():
    settings = {"eval_strategy": "epoch", "predict_with_generate": True, "max_new_tokens": 4}
    results = []
    for alpha in (100.0, None):
        record = {"compute_metrics": lambda evaluation: {"tokens": evaluation.predictions.tolist()}}
        trainer = build("llama", settings, neftune_noise_alpha=alpha, **record)
        trainer.train()
        results.append((tiny.logged(trainer, "eval_loss"), tiny.logged(trainer, "eval_tokens")))
    assert results[0] == results[1]


def test_it_is_gone_after_training_and_after_a_failure_and_back_for_the_next_run():
    trainer = build(neftune_noise_alpha=ALPHA)
    embedding, ids = trainer.model.get_input_embeddings(), torch.tensor([SHORT])

    def is_clean():
        trainer.model.train()
        return torch.equal(trainer.model(ids, output_hidden_states=True).hidden_states[0], embedding.weight[ids])

    def fail(module, *_):
        if module.training:
            raise KeyboardInterrupt

    clean_loss = build().train().training_loss
    assert trainer.train().training_loss != pytest.approx(clean_loss, abs=1e-4)
    assert is_clean()
    with trainer.model.model.norm.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert is_clean()
    assert trainer.train().training_loss != pytest.approx(clean_loss, abs=1e-4)
