"""A softmax whose logits arrive one tile of the vocabulary at a time, and its gradient.

With z a token's logits after the scale, the soft cap and the temperature, five running statistics describe it:

    peak     max(z)
    mass     sum(exp(z - peak))
    moment   sum(exp(z - peak) * (z - peak)), for the entropy
    picked   z[target]
    total    sum(z), for label smoothing and the mean logit

A summary takes two more, of which the top-1 alone needs only the second:

    squares  sum(exp(z - peak) ** 2)
    offset   argmax(z) - target, where the first of equal logits wins

The peak is never added to log(mass), which would lose three digits at logits near 1,000.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_LOGITS_PER_CORE = 1 << 17
_GROUP = 64


class Scores(NamedTuple):
    """What is read from the softmax of n tokens, in fp32 and [n] unless said otherwise.

    Attributes:
        likelihood: The log-likelihood of the smoothed target.
        entropy: Meaningful only if it was asked for.
        log_prob: Of the target itself. It has no gradient.
        summary: [n, 3] without gradient: whether the target is the likeliest token, mean(z), and log(sum(p ** 2)).
            It is [n, 1] if only `top1` was asked for, and [n, 0] if neither was.
    """

    likelihood: Tensor
    entropy: Tensor
    log_prob: Tensor
    summary: Tensor


@dataclass(frozen=True)
class Softmax:
    """The softmax of `cap * tanh(logits * scale / cap) / temperature`, and what is wanted of it."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0
    smoothing: float = 0.0
    entropy: bool = False
    entropy_gradient: bool = False
    summary: bool = False
    top1: bool = False

    @property
    def finds_argmax(self) -> bool:
        """Whether there are seven statistics, not five."""
        return self.summary or self.top1

    @property
    def factors(self) -> tuple[float, float]:
        """(inner, outer), such that z is `outer * tanh(inner * logits)`, or `outer * logits` without a cap."""
        if self.cap is None:
            return 1.0, self.scale / self.temperature
        return self.scale / self.cap, self.cap / self.temperature

    def scores(self, statistics: Tensor, vocabulary: int) -> Scores:
        """The result, once `statistics` [n, 5 or 7] has seen every tile."""
        peak, mass, moment, picked, total, *more = statistics.unbind(1)
        likelihood, log_mass = picked - peak, mass.log()
        if self.smoothing:
            likelihood = (1 - self.smoothing) * likelihood + self.smoothing * (total / vocabulary - peak)
        summary = (statistics[:, 6:] == 0).float()
        if self.summary:
            summary = torch.column_stack([summary, total / vocabulary, more[0].log() - 2 * log_mass])
        return Scores(likelihood - log_mass, log_mass - moment / mass, picked - peak - log_mass, summary)

    def coefficients(
        self, statistics: Tensor, vocabulary: int, to_likelihood: Tensor, to_entropy: Tensor | None = None
    ) -> Tensor:
        """Reduce the scores' gradients [n] to (peak, base, slope, at_target, everywhere), as [n, 5].

        But for the derivative of the cap's tanh, the gradient of a logit is then
        `exp(z - peak) * (base + slope * (z - peak)) + at_target * is_target + everywhere`.
        """
        (peak, mass, moment, *_), (inner, outer) = statistics.unbind(1), self.factors
        weight, slope = to_likelihood.float() * (inner * outer), torch.zeros_like(mass)
        if self.entropy_gradient and to_entropy is not None:
            slope = to_entropy * (-inner * outer) / mass
        base = -(weight + slope * moment) / mass
        return torch.stack([peak, base, slope, weight * (1 - self.smoothing), weight * self.smoothing / vocabulary], 1)


def initial_statistics(targets: Tensor, finds_argmax: bool = False) -> Tensor:
    """[n, 5], or [n, 7] if the softmax `finds_argmax`, for `targets` [n], before the first tile."""
    statistics = targets.new_zeros(len(targets), 7 if finds_argmax else 5, dtype=torch.float32)
    statistics[:, 0].fill_(torch.finfo(torch.float32).min)  # Finite, so that a tile of -inf gives no NaN.
    return statistics


def checked_targets(targets: Tensor, vocabulary: int, device: torch.device) -> Tensor:
    """`targets` [n] on `device`. An id outside the vocabulary, which every tile would pass over, raises an error."""
    return torch.arange(vocabulary, device=device).gather(0, targets.to(device, non_blocking=targets.is_cpu))


def update_statistics_(
    softmax: Softmax, statistics: Tensor, logits: Tensor, targets: Tensor, exponentiate: bool = False
) -> None:
    """Add a tile of `logits` [n, columns] to their `statistics`. `targets` [n] count from the tile's first column.

    With `exponentiate`, fp32 `logits` are overwritten with exp(z - peak), for the peak so far.
    """
    peak, mass, moment, picked, total, *more = statistics.split(1, dim=1)
    places, is_here = _places(targets, logits)
    picked += _transformed(softmax, logits.gather(1, places)).where(is_here, 0)
    old_peak, old_mass, old_moment, *old_more = (each.clone() for each in (peak, mass, moment, *more))
    for block in row_blocks(logits, targets[:, None], peak, mass, moment, total, *more):
        _reduce_rows_(softmax, exponentiate, *block)
    shift = old_peak - peak
    decay = shift.exp()
    mass.addcmul_(decay, old_mass)
    if softmax.entropy:
        moment.addcmul_(decay, old_moment).addcmul_(decay * shift, old_mass)
    if softmax.summary:
        more[0].addcmul_(decay.square(), old_more[0])


def write_gradient_(softmax: Softmax, coefficients: Tensor, logits: Tensor, targets: Tensor, out: Tensor) -> None:
    """Write the gradient of a tile of `logits` [n, columns] to `out`, which may be `logits` itself."""
    peak, base, slope, at_target, everywhere = coefficients.split(1, dim=1)
    places, is_here = _places(targets, logits)
    for block in row_blocks(logits, out, peak, base, slope, places, at_target.where(is_here, 0), everywhere):
        _differentiate_rows_(softmax, *block)


def exponentials_to_gradient_(
    softmax: Softmax, coefficients: Tensor, tile: Tensor, targets: Tensor, peak_then: Tensor
) -> None:
    """`write_gradient_` in place, for a `tile` of exp(z - `peak_then`), with no cap and no gradient of the entropy."""
    peak, base, _, at_target, everywhere = coefficients.split(1, dim=1)
    places, is_here = _places(targets, tile)
    tile.mul_(base * (peak_then - peak).exp()).scatter_add_(1, places, at_target.where(is_here, 0))
    if softmax.smoothing:
        tile += everywhere


def row_blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The tensors in blocks of rows. On a CPU, each of several passes over a block then finds it in the cache."""
    rows = _LOGITS_PER_CORE * torch.get_num_threads() // logits.shape[1] if logits.is_cpu else len(logits)
    return zip(*(each.split(max(rows, 1)) for each in (logits, *others)), strict=True)


def _reduce_rows_(softmax: Softmax, exponentiate: bool, logits: Tensor, *by_row: Tensor) -> None:
    """Set the mass, the moment and the squares to those of `logits` alone, and update the rest."""
    targets, peak, mass, moment, total, *more = by_row
    z = _transformed(softmax, logits)
    if softmax.smoothing or softmax.summary:
        total += z.sum(1, keepdim=True)
    if softmax.finds_argmax:
        (squares, offset), (highest, place) = more, _row_max(z)
        offset.copy_(torch.where(highest > peak, place - targets, offset))
    else:
        highest = z.amax(1, keepdim=True)
    peak.clamp_(min=highest)
    weights = logits if exponentiate else torch.empty_like(z)
    shifted = torch.sub(z, peak, out=None if softmax.entropy else weights)
    torch.exp(shifted, out=weights)
    torch.sum(weights, 1, keepdim=True, out=mass)
    if softmax.entropy:  # A word that the model rules out gives 0 x -inf, and adds nothing.
        torch.nansum(shifted.mul_(weights), 1, keepdim=True, out=moment)
    if softmax.summary:
        torch.sum(weights.square(), 1, keepdim=True, out=squares)


def _row_max(z: Tensor) -> tuple[Tensor, Tensor]:
    """`z.max(1, keepdim=True)`. A CPU finds a maximum far faster than its place, so that is sought in one group."""
    if not z.is_cpu or z.shape[1] % _GROUP:
        return z.max(1, keepdim=True)
    groups = z.unflatten(1, (-1, _GROUP))
    highest, group = groups.amax(2).max(1, keepdim=True)
    return highest, group * _GROUP + groups.gather(1, group[..., None].expand(-1, -1, _GROUP)).argmax(2)


def _differentiate_rows_(softmax: Softmax, logits: Tensor, out: Tensor, *by_row: Tensor) -> None:
    peak, base, slope, places, at_target, everywhere = by_row
    z = _transformed(softmax, logits)
    tanh_slope = None if softmax.cap is None else (z / softmax.factors[1]).square_().neg_().add_(1)
    shifted = torch.sub(z, peak, out=out if out.dtype == torch.float32 else z)
    if softmax.entropy_gradient:
        base = shifted.clamp(min=-1e3).mul_(slope).add_(base)  # Further down the probability is 0 anyway.
    gradient = shifted.exp_().mul_(base).scatter_add_(1, places, at_target)
    if softmax.smoothing:
        gradient += everywhere
    if tanh_slope is not None:
        gradient *= tanh_slope
    if gradient is not out:
        out.copy_(gradient)


def _transformed(softmax: Softmax, logits: Tensor) -> Tensor:
    """z in fp32: a new tensor, or `logits` itself if there is nothing to do."""
    inner, outer = softmax.factors
    if softmax.cap is not None:
        return (logits.float() * inner).tanh_().mul_(outer)
    return logits.float() if outer == 1.0 else logits.float() * outer


def _places(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in this tile, and whether it has one, both [n, 1]."""
    places = targets.clamp(0, logits.shape[1] - 1)
    return places[:, None], (places == targets)[:, None]
