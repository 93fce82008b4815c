"""The names of the files that we add to a standard checkpoint."""

METADATA_NAME = "hf_rlhf_trainers.json"
ARGUMENTS_NAME = "training_args.json"
RUN_RECORD_NAME = "run_record.json"
HEAD_NAME = "value_head.safetensors"
PICKLED_HEAD_NAME = "value_head.bin"  # Other libraries write this one, and we only read it.
REFERENCE_NAME = "reference.safetensors"
TRAINABLE_NAME = "trainable.safetensors"
PROMPT_ENCODER_NAME = "prompt_encoder.safetensors"
BASE_FOLDER = "base"
CRITIC_FOLDER = "critic"
FROZEN_TOWERS_NAME = "frozen_towers.json"
FROZEN_COPY_NAME = "frozen_copy.safetensors"
TRL_REFERENCE_NAME = "ref/adapter_model.safetensors"  # TRL writes this one, and we only read it.
GIVEN_REFERENCE_NAME = "ref_model.json"
REFERENCE_SCORES_NAME = "reference_log_probs.safetensors"
ROLLOUT_NAME = "rollout.safetensors"
ROLLOUT_STATE_NAME = "rollout.json"

EXTRA_WEIGHTS = (HEAD_NAME, REFERENCE_NAME, TRAINABLE_NAME, PROMPT_ENCODER_NAME)

PROCESSOR_TEMPLATE_NAMES = ("processor_config.json", "chat_template.json")  # In the order in which they count.
_PREPROCESSOR_NAMES = ("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json")
PROCESSOR_NAMES = (*PROCESSOR_TEMPLATE_NAMES, *_PREPROCESSOR_NAMES)
