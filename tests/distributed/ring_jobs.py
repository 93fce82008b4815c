"""What each rank checks of ring attention. The reference is always one row at a time, in that rank alone."""

import random

import pytest
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import distributed

from hf_rlhf_trainers import CriticModel, RewardArguments, RewardModel, RewardTrainer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.packing import ring_slice

from .. import tiny
from . import backends

DYNAMIC_ROPE = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
}


def ring_groups():
    """Rings of 2, and the ring of all ranks, in which a block visits more than one rank."""
    return [distributed.new_subgroups(size)[0] for size in sorted({2, distributed.get_world_size()})]


def built(model_class, kind="llama", **config):
    torch.manual_seed(0)
    return model_class.from_backbone(tiny.config(kind, **config)).train()


def mean_gradients(model, loss, group):
    gradients = tiny.gradients(model, loss)
    for gradient in gradients.values():
        distributed.all_reduce(gradient.div_(distributed.get_world_size(group)), group=group)
    return gradients


def values_alone(model, row):
    return model.head(model.pretrained_model(torch.tensor([row]))[0])[0, :, 0]


def assert_equals_rows_alone(model, rows, group, tolerance=1e-4):
    alone = [values_alone(model, row) for row in rows]
    if isinstance(model, RewardModel):
        expected = torch.stack([values[-1] for values in alone])
    else:
        expected = torch.nn.utils.rnn.pad_sequence([values[:-1] for values in alone], batch_first=True)
    weights = torch.arange(expected.numel()).sin().view_as(expected) + 0.1
    expected_gradients = tiny.gradients(model, (expected * weights).sum())
    end_to_end = torch.tensor([[token for row in rows for token in row]])
    for batch in (tiny.padded(rows, "left"), {"input_ids": end_to_end, "packed_seq_lens": list(map(len, rows))}):
        found = model(**batch, ring_group=group)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        assert (
            tiny.relative_error(mean_gradients(model, (found * weights).sum(), group), expected_gradients) < tolerance
        )


def models_match_one_row_at_a_time(_backend):
    for group in ring_groups():
        rows = tiny.branching_rows(seed=distributed.get_global_rank(group, 0))  # Each ring has a batch of its own.
        for model_class in (RewardModel, CriticModel):
            for kind in ("llama", "gpt2", "qwen2", "mixtral"):
                assert_equals_rows_alone(built(model_class, kind), rows, group)
        assert_equals_rows_alone(built(RewardModel), [[7]], group)  # Fewer tokens than ranks.
        assert_equals_rows_alone(built(RewardModel, head_dim=6), rows, group)
        assert_equals_rows_alone(built(CriticModel, **DYNAMIC_ROPE), rows[:1], group)
        (checkpointed := built(CriticModel)).gradient_checkpointing_enable()
        assert_equals_rows_alone(checkpointed, rows, group)
        with torch.autocast("cpu", torch.bfloat16):
            assert_equals_rows_alone(built(CriticModel), rows, group, tolerance=0.06)


def any_layout_and_window_match(_backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring_slice, "_WINDOW_TILE", 2)
        for group in ring_groups():
            for seed in range(12):
                generator = random.Random(seed)
                rows = [generator.choices([7, 8], k=generator.randint(2, 12)) for _ in range(generator.randint(1, 6))]
                model = built(CriticModel, "mistral", sliding_window=[2, 3, 5, 100][seed % 4], num_hidden_layers=1)
                assert_equals_rows_alone(model, rows, group)


def saved_bytes_fall_with_the_ring(_backend):
    model, ids = built(RewardModel), torch.randint(5, tiny.VOCABULARY, (1, 2048))
    weights = {weight.data_ptr() for weight in model.parameters()}

    def saved_bytes(group):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _graph = model(ids, ring_group=group)
        return sum(size for address, size in storages.items() if address not in weights)

    for group in ring_groups():
        assert saved_bytes(group) < 1.1 * saved_bytes(None) / distributed.get_world_size(group)


def noise_has_the_rows_bound_and_differs_between_ranks(backend):
    model, rows, noises = tiny.language_model(), [{"input_ids": [7] * 50}], []
    args = backends.arguments(backend, SFTArguments, ring_attention_size=2, neftune_noise_alpha=5.0, max_steps=1)
    clean = model.get_input_embeddings().weight[7].detach().clone()
    trainer = SFTTrainer(model, args, train_dataset=rows * 8)
    assert trainer.compute_path.fast
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: noises.append(inputs[0].detach() - clean))
    trainer.train()
    assert noises[0].shape[1] == 4 * 50 // 2 + 1
    assert noises[0].abs().max().item() == pytest.approx(5 / (50 * 32) ** 0.5, rel=0.01)
    first, second = trainer.accelerator.gather(noises[0])[:2]
    assert not torch.allclose(first, second, atol=0.01)


def what_cannot_work_is_refused(backend):
    group, ids = ring_groups()[0], torch.tensor([[5, 6, 7]])
    with pytest.raises(ValueError, match="needs the same batch on every process"):
        built(RewardModel)(ids + distributed.get_rank(), ring_group=group)
    with pytest.raises(ValueError, match="does not support attention dropout"):
        built(RewardModel, attention_dropout=0.1)(ids, ring_group=group)
    with pytest.raises(ValueError, match=r"needs the fast path.*return_output"):
        built(RewardModel)(ids, ring_group=group, return_output=True)
    args = backends.arguments(backend, RewardArguments, ring_attention_size=2)
    with pytest.raises(ValueError, match="needs the fast path"):
        RewardTrainer(
            tiny.reward_model("bloom"), args, train_dataset=tiny.pairs(), processing_class=tiny.tokenizer()
        ).train()
    with pytest.raises(ValueError, match="must divide the number of processes"):
        RewardTrainer(tiny.reward_model(), backends.arguments(backend, RewardArguments, ring_attention_size=3))


def a_ring_shares_shuffled_and_streamed_batches(backend):
    """Rings divide the rows among them, and the trainer counts each once."""
    rows = [{"input_ids": [5 + number] * 4} for number in range(16)]
    for dataset in (rows, Dataset.from_list(rows).to_iterable_dataset(num_shards=4)):
        steps = 16 // distributed.get_world_size()
        settings = {"per_device_train_batch_size": 2, "max_steps": steps, "include_num_input_tokens_seen": "all"}
        args, seen = backends.arguments(backend, SFTArguments, ring_attention_size=2, **settings), []

        class Watching(SFTTrainer):
            def training_step(self, model, inputs, num_items_in_batch=None, seen=seen):
                seen += inputs["input_ids"][:, 0].tolist()
                return super().training_step(model, inputs, num_items_in_batch)

        (trainer := Watching(tiny.language_model(), args, train_dataset=dataset)).train()
        assert sorted(gather_object(seen)) == sorted([*range(5, 21)] * 2)
        assert trainer.state.num_input_tokens_seen == 16 * 4


JOBS = [
    models_match_one_row_at_a_time,
    any_layout_and_window_match,
    saved_bytes_fall_with_the_ring,
    noise_has_the_rows_bound_and_differs_between_ranks,
    what_cannot_work_is_refused,
    a_ring_shares_shuffled_and_streamed_batches,
]
