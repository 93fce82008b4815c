"""How a run is divided among processes."""

from transformers import Trainer


class ParallelismMixin(Trainer):
    """Facts that several mixins ask for."""

    @property
    def _has_engine(self) -> bool:
        return self.is_deepspeed_enabled or self.is_fsdp_enabled

    @property
    def _splits_model_or_rows(self) -> bool:
        """Whether tensor, context or sequence parallelism gives several processes the same rows."""
        config = self.accelerator.parallelism_config
        return config is not None and config.non_data_parallel_size > 1
