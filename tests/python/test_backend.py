"""torch.compile with the back end: on the GPU if there is one, else in the interpreter."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelwright import api
from kernelwright.backend import backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")


@pytest.fixture
def verdicts():
    """Of each graph that is optimized."""
    found, optimize = [], api.optimize

    def recording(*args, **kwargs):
        module = optimize(*args, **kwargs)
        found.append(module.kernelwright)
        return module

    torch.compiler.reset()
    torch.manual_seed(0)
    with mock.patch.object(api, "optimize", recording):
        yield found


def test_the_entry_point_names_the_back_end(examples):
    project = tomllib.loads((examples.parent / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["kernelwright"]
    assert EntryPoint("kernelwright", value, "torch_dynamo_backends").load() is backend


def test_training_follows_eager(verdicts):
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(24, 3)]
    eager = nn.Sequential(*layers).to(DEVICE)
    twin = copy.deepcopy(eager)
    x, labels = torch.randn(6, 2, 8, device=DEVICE), torch.randint(3, (6,), device=DEVICE)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(1)
        for _ in range(4):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(torch.compile(twin, backend=backend))) == pytest.approx(list(losses(eager)), rel=2e-3)
    torch.testing.assert_close(twin.state_dict(), eager.state_dict(), rtol=2e-3, atol=2e-3)
    assert [verdict["status"] for verdict in verdicts] == ["pass", "pass"]


def test_each_size_is_built_once_and_results_keep_their_strides(verdicts):
    def function(x):
        return x.T.softmax(0) + x.T * x.shape[0], x.T.tanh()

    compiled = torch.compile(function, backend=backend, dynamic=True, options={"budget": 1})
    for rows in (5, 7, 5):
        x = torch.randn(rows, 3, device=DEVICE)
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)
    assert len(verdicts) == 2


def test_a_view_that_needs_its_arguments_strides_is_compiled(verdicts):
    def function(x):
        return x.T.view(-1).tanh()

    x = torch.randn(5, 3, device=DEVICE).T
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
    assert [verdict["status"] for verdict in verdicts] == ["pass"]


def test_as_strided_reads_a_transposed_arguments_memory(verdicts):
    x = torch.arange(16.0, device=DEVICE).view(4, 4).T
    assert torch.compile(lambda x: -x.as_strided([2], [1]), backend=backend)(x).tolist() == [0, -1]


def test_a_hook_that_is_added_later_runs(verdicts):
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(9, device=DEVICE)
    compiled = torch.compile(lambda x: model(x), backend=backend, options={"budget": 0})
    compiled(x)
    model[0].register_forward_hook(lambda layer, inputs, output: output * 2)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_global_pool_of_channels_last_is_compiled(verdicts):
    x = torch.randn(2, 4, 3, 3, device=DEVICE).to(memory_format=torch.channels_last)
    pool = nn.AdaptiveAvgPool2d(1)
    torch.testing.assert_close(torch.compile(lambda x: pool(x.tanh()), backend=backend)(x), pool(x.tanh()))
    assert [verdict["status"] for verdict in verdicts] == ["pass"]


def test_a_graph_that_cannot_be_verified_stays_with_pytorch(verdicts):
    with pytest.warns(UserWarning, match="leaves a graph to PyTorch: bad_task"):
        assert not torch.compile(lambda x: x - x, backend=backend)(torch.randn(9, device=DEVICE)).any()


def test_an_unknown_option_is_an_error(verdicts):
    with pytest.raises(Exception, match="no option 'speed'"):
        torch.compile(lambda x: x + 1, backend=backend, options={"speed": 1})(torch.ones(2))
