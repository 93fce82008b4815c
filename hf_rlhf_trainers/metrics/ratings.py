"""How well a head predicts ratings."""

from torch import Tensor


def rating_metrics(predictions: Tensor, ratings: Tensor) -> dict[str, float]:
    """One attribute's `mse`, `mae` and Pearson's `correlation`, from [responses] each, where a missing rating is NaN.

    Without a rating there are none, and there is no correlation with what is constant.
    """
    predictions, ratings = (values[~ratings.isnan()].double() for values in (predictions, ratings))
    if not len(ratings):
        return {}
    errors = predictions - ratings
    metrics = {"mse": errors.square().mean(), "mae": errors.abs().mean()}
    if predictions.min() != predictions.max() and ratings.min() != ratings.max():
        first, second = predictions - predictions.mean(), ratings - ratings.mean()
        metrics["correlation"] = first @ second / (first.norm() * second.norm())
    return {name: float(value) for name, value in metrics.items()}
