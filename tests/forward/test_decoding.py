import pytest
import torch
from torch import nn

from hf_rlhf_trainers.forward.decoding import weights_first


@pytest.mark.parametrize("tokens", [(), (0,), (1, 1), (3, 1), (2, 5), (64,), (65, 1)])
@pytest.mark.parametrize(("features", "bias"), [(1, True), (7, False), (5000, True)])
def test_either_order_gives_the_layers_own_result(tokens, features, bias):
    model, states = nn.Sequential(nn.Linear(6, features, bias)), torch.randn(*tokens, 6)
    with weights_first(model):
        found = model(states)
    torch.testing.assert_close(found, model(states))
    assert found.is_contiguous() and "forward" not in vars(model[0])


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch has no MKL")
def test_only_plain_fp32_layers_are_changed():
    class Subclass(nn.Linear):
        pass

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).bfloat16(), Subclass(2, 2), nn.Linear(2, 2))
    model[3].forward = torch.neg
    with weights_first(model):
        assert ["forward" in vars(layer) for layer in model[:3]] == [True, False, False]
        assert model[3].forward is torch.neg


@pytest.mark.parametrize("compiled", ["module", "forward", "wrapper"])
def test_a_model_with_a_compiled_part_is_left_alone(compiled):
    model = nn.Sequential(linear := nn.Linear(2, 2), part := nn.Identity())
    if compiled == "module":
        part.compile()
    elif compiled == "forward":
        model.forward = torch.compile(model.forward)
    else:
        model[1] = torch.compile(part)
    with weights_first(model):
        assert "forward" not in vars(linear)


def test_autocast_inside_the_model_gives_the_stock_result():
    model, states = nn.Sequential(nn.Linear(64, 64)), torch.randn(8, 64)
    with weights_first(model), torch.autocast("cpu"):
        found = model(states)
    with torch.autocast("cpu"):
        assert torch.equal(found, model(states))
