"""`hf-rlhf chat`."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module

import torch
from transformers import set_seed

from ..checkpoints.formats import find_ilql_heads
from ..data.errors import naming_row, printable
from ..models.heads.ilql import ILQL_CLASSES
from ..models.options import Loading
from ..models.precision import loading_dtype
from ..models.quantization import dequantizing, keep_4bit_layout
from ..models.scorer import RewardScorer
from ..models.tokenizers import load_tokenizer
from ..trainers.arguments import option
from ..trainers.components.model_setup import ModelKind
from .conversation import Conversation
from .inputs import GenerationInputs
from .predict import check_language_model
from .score import check_scorer
from .settings import Settings
from .usage import setting_up


@dataclass(kw_only=True)
class ChatInputs(GenerationInputs):
    """What `chat` takes."""

    reward_model: str | None = option(
        None, "A reward model's name or folder. Each answer is followed by the score of the conversation so far."
    )
    system_prompt: str | None = option(None, "A system message with which every conversation starts.")
    chat_template_kwargs: dict | None = option(
        None, 'Keywords for the chat template, as JSON, such as `{"enable_thinking": false}`.'
    )
    raw: bool = option(
        False,
        "Give the model each line as a whole prompt, with no chat template and no history. Use it for a model that "
        r"was trained on plain prompts and completions. Type `\n` for a line break.",
    )
    max_new_tokens: int | None = option(
        None, "The most tokens in an answer. By default as in the model's generation config, or else 256."
    )
    max_length: int | None = option(
        None,
        "The oldest messages are dropped when the conversation comes close to this many tokens. By default the "
        "max_length that the model was trained with, or else its context length.",
    )
    seed: int | None = option(None, "The seed for sampling. Without one, each start gives other samples.")
    use_cpu: bool = option(False, "Run on the CPU even if there is a GPU.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("max_new_tokens", 1), ("max_length", 2), ("seed", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"--{name} must be {least} or more; got {value}.")
        if self.raw and (self.system_prompt or self.chat_template_kwargs):
            raise ValueError("--raw uses no chat template, so leave out --system_prompt and --chat_template_kwargs.")


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Answer each line of standard input. Answers and scores go to standard output, and notices to standard error."""
    with setting_up():
        inputs = Settings.parse(command, description, flags, ChatInputs, ChatInputs).build(ChatInputs)
        with redirect_stdout(sys.stderr):
            conversation, scorer = _load(inputs)
    if inputs.seed is not None:
        set_seed(inputs.seed)
    for line in _lines():
        if line.strip() in ("/quit", "/exit"):
            break
        if line.strip() == "/clear":
            conversation.history.clear()
            _notify("The history is cleared.")
        elif line.strip():
            with naming_row("The message"):
                exchange = conversation.answer(line.replace(r"\n", "\n") if inputs.raw else line, _write)
            if exchange.is_interrupted:
                if not sys.stdin.isatty():  # A pipe has its next message ready, so there is no other moment to quit.
                    raise KeyboardInterrupt
                _notify("The answer was stopped. Press Ctrl-C again to quit.")
            elif scorer is not None:
                ranked = scorer.rank(
                    exchange.prompt, [exchange.response], chat_template_kwargs=inputs.chat_template_kwargs
                )
                _write(f"Score: {ranked[0]['score']:.4f}\n")
    return 0


def _load(inputs: ChatInputs) -> tuple[Conversation, RewardScorer | None]:
    """Open the models in the classes and dtypes that `predict` and `score` use."""
    loading = inputs.loading_options(None)
    check_language_model(saved := inputs.saved(loading))
    if (tokenizer := load_tokenizer(inputs.model, **loading)) is None:
        raise ValueError(f"{inputs.model} has no tokenizer. Save one into its folder.")
    if tokenizer.chat_template is None and not inputs.raw:
        _notify("If this model was trained on plain prompts and completions, pass --raw.")
    accelerator = None if inputs.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    device, scorer = accelerator or torch.device("cpu"), None
    if inputs.reward_model is not None:
        check_scorer(inputs.reward_model)
        scorer = RewardScorer.from_pretrained(inputs.reward_model, device=device)

    loading.setdefault("dtype", loading_dtype(bool(saved.adapter_config), device))
    if Loading.parse(loading).quantizes or saved.metadata.quantization is not None:
        loading["device_map"] = {"": device}  # Quantised weights are placed as they load.
    loading |= dequantizing(saved, Loading.parse(loading))
    model = ModelKind(None if find_ilql_heads(saved) is None else ILQL_CLASSES).load(inputs.model, **loading).eval()
    keep_4bit_layout(model)
    if "device_map" not in loading:
        model.to(device)
    options = inputs.generation_options | {name: getattr(inputs, name) for name in ("max_new_tokens", "stop_strings")}
    with naming_row("The first message"):
        conversation = Conversation(
            model,
            tokenizer,
            options,
            _notify,
            max_length=inputs.max_length or saved.metadata.max_length,
            system_prompt=inputs.system_prompt,
            template_options=inputs.chat_template_kwargs,
            raw=inputs.raw,
        )
    return conversation, scorer


def _lines() -> Iterator[str]:
    """The lines of standard input. Only a terminal gets a greeting and a prompt."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import_module("readline")  # With it, `input` has line editing and recalls earlier lines.
        _notify("Type a message. Ctrl-C stops an answer, /clear forgets the history, and /quit or Ctrl-D quits.")
    with suppress(EOFError):
        while True:
            yield input("\n> " if is_terminal else "").removeprefix("\ufeff").removesuffix("\r")
    _write("\n" * is_terminal)


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)


def _notify(notice: str) -> None:
    print(printable(notice), file=sys.stderr)
