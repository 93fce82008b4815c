"""The divergence between two models' predictions, from the logits of one chunk of tokens at a time.

Its gradient needs sums over both whole distributions. Tiles of the vocabulary would be formed once more for those, so
a chunk has all of a token's logits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..losses.divergence import entropy, generalized_jsd
from .any_head import in_chunks
from .softmax import row_blocks
from .vocabulary import Head, LogitRule

# Several fp32 tensors of a chunk's size exist at once. With fewer tokens the products would wait for the weights.
CPU_CHUNK_TOKENS, ACCELERATOR_CHUNK_TOKENS = 128, 512

Logits = Callable[[Tensor], Tensor]
"""From the numbers [m] of some tokens, on the host, to their logits [m, vocabulary], which it forms only then."""


def token_divergences(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    teacher: Logits,
    *,
    beta: float,
    rule: LogitRule = LogitRule(),
    temperature: float = 1.0,
    entropy_gradient: bool = False,
    sized_for: int = 0,
) -> Tensor:
    """What `token_scores` gives for the student, and its `generalized_jsd` from the `teacher`.

    Args:
        hidden: [n, width] what the student's `head` is given.
        head: Any function from such states to logits. It is called on chunks of tokens, and so is the `teacher`.
        targets: [n] ids.
        teacher: Its logits for the tokens 0 to n - 1.
        beta: Which divergence.
        rule: What the student does to its head's output.
        temperature: What both models' logits are then divided by.
        entropy_gradient: If False, the entropy counts as a constant, which is cheaper.
        sized_for: Both heads are called as often as they would be for this many tokens, if those are more.

    Returns:
        [3, n] each target's log-probability, the entropy and the divergence, in fp32, on the head's device.
    """

    def log_softmax(logits: Tensor) -> Tensor:
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def compare(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
        own = log_softmax(rule(logits.float()))
        divergence = generalized_jsd(own, log_softmax(teacher_logits.float()), beta)
        picked = own.gather(1, targets[:, None]).squeeze(1)
        return torch.stack([picked, entropy(own if entropy_gradient else own.detach()), divergence])

    def score(hidden: Tensor, targets: Tensor, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_logits = teacher(tokens)
        logits = head(hidden)
        blocks = row_blocks(logits, teacher_logits.to(logits.device), targets.to(logits.device))
        return torch.cat([compare(*block) for block in blocks], 1)

    size = CPU_CHUNK_TOKENS if hidden.is_cpu else ACCELERATOR_CHUNK_TOKENS
    return torch.cat(in_chunks(score, (hidden, targets, torch.arange(len(targets))), size, sized_for), 1)
