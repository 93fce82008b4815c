"""How far a student's distributions over a vocabulary are from a teacher's."""

import math

import torch
from torch import Tensor


def generalized_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The generalised Jensen-Shannon divergence of arXiv 2306.13649, in nats.

    With the mixture `m = (1 - beta) * student + beta * teacher`, that is
    `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`. It vanishes at both ends, which stand for the KL divergences
    that it tends to, up to a factor.

    Args:
        student: [..., vocabulary] the result of a `log_softmax`.
        teacher: The same, without a gradient.
        beta: 0 for the forward divergence `KL(teacher, student)`, and 1 for the reverse, `KL(student, teacher)`.

    Returns:
        [...].
    """
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    # The mixture is the distribution that minimises the sum, so the gradient through it is 0.
    mixture = torch.logaddexp(student.detach() + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def entropy(logprobs: Tensor) -> Tensor:
    """[...] that of `logprobs` [..., vocabulary], in nats."""
    return -_expectation(logprobs, logprobs)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return _expectation(first, first - second)


def _expectation(logprobs: Tensor, values: Tensor) -> Tensor:
    """A word that the distribution rules out adds nothing, even if its value is not finite."""
    probabilities = logprobs.exp()
    return (probabilities * values.where(probabilities != 0, 0)).sum(-1)
