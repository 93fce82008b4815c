"""Giving a tokenizer another model's chat template, with the tokens that it writes."""

import re
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from .rendering import template_text

_MARKUP = re.compile(r"<([|\uff5c])[^<>\s'\"{}]+?\1>")  # <|im_start|>, also with full-width bars.


def adopt_template(tokenizer: PreTrainedTokenizerBase, template_path: str) -> None:
    """Set the template of a `.jinja` file or of another tokenizer, and add its special tokens that are missing."""
    if Path(template_path).is_file():
        template = Path(template_path).read_text(encoding="utf-8-sig")
        special, ordinary = [match[0] for match in _MARKUP.finditer(template)], []
    else:
        source = _load(template_path)
        # Tokens that it names, such as `eos_token`, will be this tokenizer's own.
        template = source.chat_template
        tokens = {token: id_ for token, id_ in template_tokens(source).items() if token in template_text(source)}
        special = [token for token, id_ in tokens.items() if source.added_tokens_decoder[id_].special]
        ordinary = [token for token in tokens if token not in special]
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in dict.fromkeys(special) if token not in known], special_tokens=True)
    tokenizer.add_tokens([token for token in ordinary if token not in known])
    tokenizer.chat_template = template


def template_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The added tokens that the tokenizer's chat template spells out or names, with their ids, in order."""
    template = template_text(tokenizer)
    named = {str(token) for name, token in tokenizer.special_tokens_map.items() if name in template}
    added = sorted(tokenizer.get_added_vocab().items(), key=lambda item: item[1])
    return {token: id_ for token, id_ in added if token.strip() and (token in template or token in named)}


def _load(name: str) -> PreTrainedTokenizerBase:
    expected = "chat_template_path must be a .jinja file or a tokenizer with a chat template"
    if name.endswith((".jinja", ".j2")):
        raise ValueError(f"{expected}; there is no file {name}.")
    try:
        source = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{expected}; {name} cannot be loaded: {error}") from error
    if source.chat_template is None:
        raise ValueError(f"{expected}; {name} has none.")
    return source
