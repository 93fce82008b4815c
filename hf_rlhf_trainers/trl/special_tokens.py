"""The tokens and the chat template that a TRL config names."""

from collections.abc import Callable
from itertools import count, islice
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments

from ..introspection import Model, embedding_rows, id_list, is_language_model, unwrap_peft
from .configs import trl_settings

_VOCABULARY_MULTIPLE = 64
_TEMPLATE_ENDINGS = (".jinja", ".j2")


def check_names(args: TrainingArguments, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Raise for a token or a template file that does not exist, which needs no model to find out."""
    given = trl_settings(args)
    for role in given.keys() & {"eos_token", "pad_token"}:
        if tokenizer is not None:
            _token_id(tokenizer, role, given[role])
    if (path := given.get("chat_template_path", "")).endswith(_TEMPLATE_ENDINGS) and not Path(path).is_file():
        raise FileNotFoundError(f"chat_template_path names {path}, and there is no such file.")


def set_named_tokens(
    model: Model, args: TrainingArguments, tokenizer_for: Callable[[Model], PreTrainedTokenizerBase | None]
) -> None:
    """Apply `eos_token` and `pad_token`, if `args` is a TRL config that has them."""
    for role, set_token in (("eos_token", set_eos_token), ("pad_token", set_pad_token)):
        if (token := trl_settings(args).get(role)) is not None:
            if (tokenizer := tokenizer_for(model)) is None:
                raise ValueError(f"{role} needs a tokenizer; pass it as processing_class.")
            set_token(model, tokenizer, token)


def set_eos_token(model: Model, tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    """Have texts end with this token, and generation stop there too."""
    base = unwrap_peft(model)
    base.config.get_text_config().eos_token_id = token_id = _assign(tokenizer, "eos_token", token)
    if is_language_model(base) and token_id not in (stops := id_list(base.generation_config.eos_token_id)):
        base.generation_config.eos_token_id = [token_id, *stops]


def set_pad_token(model: Model, tokenizer: PreTrainedTokenizerBase, token: str) -> None:
    """Have the tokenizer and the model agree on this padding."""
    base = unwrap_peft(model)
    base.config.get_text_config().pad_token_id = token_id = _assign(tokenizer, "pad_token", token)
    if is_language_model(base):
        base.generation_config.pad_token_id = token_id


def take_template(model: Model, tokenizer: PreTrainedTokenizerBase, path: str) -> list[int]:
    """Set the template of a `.jinja` file, or that of another tokenizer with all its added tokens and its EOS.

    In that case the embeddings and the tokenizer both grow to a multiple of 64. Returns the ids that are new.
    """
    if path.endswith(_TEMPLATE_ENDINGS):
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
        return []
    source, base, size = (
        AutoTokenizer.from_pretrained(path, trust_remote_code=False),
        unwrap_peft(model),
        len(tokenizer),
    )
    known = tokenizer.get_vocab()
    tokenizer.chat_template = source.get_chat_template()
    tokenizer.add_tokens([token for token in source.added_tokens_decoder.values() if token.content not in known])
    if is_language_model(base):
        base.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(source.eos_token)
    set_eos_token(model, tokenizer, source.eos_token)

    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=_VOCABULARY_MULTIPLE)
    known = tokenizer.get_vocab()
    fillers = (name for number in count() if (name := f"<extra_id_{number}>") not in known)
    tokenizer.add_tokens(list(islice(fillers, (embedding_rows(base) or len(tokenizer)) - len(tokenizer))))
    return list(range(size, len(tokenizer)))


def _assign(tokenizer: PreTrainedTokenizerBase, role: str, token: str) -> int:
    token_id = _token_id(tokenizer, role, token)
    setattr(tokenizer, role, token)
    return token_id


def _token_id(tokenizer: PreTrainedTokenizerBase, role: str, token: str) -> int:
    if (token_id := tokenizer.get_vocab().get(token)) is None:
        raise ValueError(f"{role}={token!r} is not in the tokenizer's vocabulary. Add it first, or name one that is.")
    return token_id
