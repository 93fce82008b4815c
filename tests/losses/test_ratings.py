import math

import pytest
import torch

from hf_rlhf_trainers.losses.ratings import rating_loss
from hf_rlhf_trainers.metrics.ratings import rating_metrics

NAN = math.nan


def test_a_missing_rating_costs_nothing_and_has_no_gradient():
    predictions = torch.tensor([[1.0, 2.0], [0.5, -1.0]], dtype=torch.bfloat16, requires_grad=True)
    losses = rating_loss(predictions, torch.tensor([[4.0, NAN], [0.0, 1.0]]))
    assert (losses.tolist(), losses.dtype) == ([[9, 0], [0.25, 4]], torch.float32)
    losses.sum().backward()
    assert predictions.grad.tolist() == [[-6, 0], [1, -4]]


def test_errors_and_correlation_by_hand():
    # Errors of 0, -1 and -2. The deviations are -1, 0, 1 and -2, 0, 2 in the first, and 0, -2, 2 in the second.
    predictions = torch.tensor([1.0, 2.0, 9.0, 3.0])
    assert rating_metrics(predictions, torch.tensor([1.0, 3.0, NAN, 5.0])) == pytest.approx(
        {"mse": 5 / 3, "mae": 1, "correlation": 1}
    )
    assert rating_metrics(predictions, torch.tensor([3.0, 1.0, NAN, 5.0]))["correlation"] == pytest.approx(0.5)


def test_what_is_undefined_is_left_out():
    assert rating_metrics(torch.tensor([1.0, 2.0]), torch.tensor([NAN, NAN])) == {}
    assert rating_metrics(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 2.0])) == {"mse": 0.5, "mae": 0.5}
