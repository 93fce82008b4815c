"""A pad token that ends no row.

Stock sequence classifiers ignore the attention mask and read the last token that is not `config.pad_token_id`.
With pad = EOS they skip a real EOS, and so would disagree with the score that was trained.
"""

import logging
from collections.abc import Collection, Iterable, Iterator

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..introspection import Model, embedding_rows, id_list

logger = logging.getLogger(__name__)


class PadKeeper:
    """Keeps a model's pad token apart from the last tokens of all the rows that it has seen."""

    def __init__(self, model: Model, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._final_ids: set[int] = set()
        self.pad_id = separate_pad_token(model, tokenizer, self._final_ids)

    def see(self, final_ids: Iterable[int]) -> None:
        """Take note of rows that end in these tokens."""
        self._final_ids.update(final_ids)
        if self.pad_id in self._final_ids or self.pad_id != self._model.config.get_text_config().pad_token_id:
            self.pad_id = separate_pad_token(self._model, self._tokenizer, self._final_ids)


def separate_pad_token(model: Model, tokenizer: PreTrainedTokenizerBase | None, final_ids: Collection[int]) -> int:
    """Give the model's config and the tokenizer one pad token that is neither EOS nor in `final_ids`."""
    config, rows = model.config.get_text_config(), embedding_rows(model) or 0
    eos = config.eos_token_id if tokenizer is None and hasattr(config, "eos_token_id") else None
    taken = {*final_ids, getattr(tokenizer, "eos_token_id", None), *id_list(eos)}
    candidates = _candidates(config, tokenizer, rows)
    pad_id = next((id_ for id_ in candidates if id_ is not None and 0 <= id_ < rows and id_ not in taken), None)
    if pad_id is None:
        raise ValueError(
            "No token can be used for padding, because each one is the last token of some row. Add a pad token and "
            "resize the embeddings."
        )

    config.pad_token_id = pad_id
    if tokenizer is not None and tokenizer.pad_token_id != pad_id:
        token = tokenizer.convert_ids_to_tokens(pad_id)
        if tokenizer.pad_token is not None:
            logger.warning(
                f"Padding with {token!r} instead of {tokenizer.pad_token!r}: a reward model needs a pad token that "
                "has an embedding and is never the last token of a row."
            )
        tokenizer.pad_token = token
    return pad_id


def _candidates(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None, rows: int) -> Iterator[int | None]:
    if tokenizer is None:
        yield getattr(config, "pad_token_id", None)
        yield from reversed(range(rows))
        return
    # A saved pad token is matched in raw text, so an ordinary one such as "!" would change how text is tokenised.
    present = (tokenizer.pad_token_id, getattr(config, "pad_token_id", None))
    yield from (id_ for id_ in present if id_ in tokenizer.added_tokens_decoder)
    special = {id_: str(token) for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    yield from (id_ for id_, token in special.items() if "pad" in token.lower())
    yield from sorted(special.keys() - {tokenizer.bos_token_id}, reverse=True)
    # Failing those, an entry whose spelling text does not contain, such as a long run of byte-level escapes.
    vocabulary = tokenizer.get_vocab()
    for token in sorted(vocabulary, key=lambda token: (token.isascii(), -len(token), token)):
        yield vocabulary[token]
