"""Making chosen steps of a run go wrong."""

import torch
from transformers import TrainerCallback

from hf_rlhf_trainers.distributed.sharding import full_state_dict


class Spoiling(TrainerCallback):
    """Makes the gradients of these `steps` infinite, and notes for every step whether it `changed` a weight."""

    def __init__(self, steps=()):
        self.steps, self.changed = steps, []

    def on_step_begin(self, args, state, control, model, **_):
        def spoil(_layer, _inputs, output):
            if output.requires_grad and state.global_step + 1 in self.steps:
                output.register_hook(lambda gradient: gradient + torch.inf)

        self._hook = model.get_input_embeddings().register_forward_hook(spoil)
        self._before = {name: each.clone() for name, each in full_state_dict(model).items()}

    def on_step_end(self, args, state, control, model, **_):
        self._hook.remove()
        self.changed.append(any(not each.equal(self._before[name]) for name, each in full_state_dict(model).items()))


def spoil_loss(trainer, steps):
    """Make the losses of these `steps` infinite, and leave their gradients as they are."""
    compute = trainer.compute_loss

    def compute_loss(*arguments, **options):
        return compute(*arguments, **options) + (torch.inf if trainer.state.global_step + 1 in steps else 0)

    trainer.compute_loss = compute_loss
