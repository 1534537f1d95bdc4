"""The kernels never call the layers, so the encoder must notice any layer that is not plain."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import gpu_prep as gp
from gpu_prep.nn.pillar_net import read_layers
from tests.support.padded import (
    CONFIG,
    Padded,
    assert_close,
    make_clouds,
    randomize_parameters,
    run_step,
)


class AnyRankBatchNorm(nn.modules.batchnorm._BatchNorm):
    """What mmengine puts in place of a SyncBatchNorm."""

    def _check_input_dim(self, input):
        pass


class ScaledBatchNorm(AnyRankBatchNorm):
    """It has its own `forward`, as apex's has."""

    def forward(self, input):
        return 2 * super().forward(input)


class FrozenBatchNorm2d(nn.BatchNorm1d):
    def forward(self, input):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def quantize_linear(layer):
    weight = quantization.default_weight_fake_quant
    layer.linear.qconfig = quantization.QConfig(activation=nn.Identity, weight=weight)
    layer.linear = torch.ao.nn.qat.Linear.from_float(layer.linear)


def prune_linear(layer):
    prune.l1_unstructured(layer.linear, "weight", 0.5)
    layer.linear.weight_orig.data *= 3  # as an optimizer step does, which leaves `weight` stale


def replace(name, create):
    return lambda layer: setattr(layer, name, randomize_parameters(create()))


FOLDED = {
    "batch norm subclass": replace("norm", lambda: AnyRankBatchNorm(8)),
    "frozen": replace("norm", lambda: FrozenBatchNorm2d(8)),
    "bias": replace("linear", lambda: nn.Linear(10, 8)),
    "parametrization": lambda layer: parametrizations.weight_norm(layer.linear),
}
CALLED = {
    "own forward": replace("norm", lambda: ScaledBatchNorm(8)),
    "identity": replace("norm", nn.Identity),
    "pruned": prune_linear,
    "quantization-aware": quantize_linear,
    "linear hook": lambda layer: layer.linear.register_forward_hook(lambda _, x, y: y.abs()),
    "norm hook": lambda layer: layer.norm.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "backward hook": lambda layer: layer.norm.register_full_backward_pre_hook(
        lambda _, gradients: (2 * gradients[0],)
    ),
}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("form", ["packed", "padded", "dynamic", "voxels"])
@pytest.mark.parametrize("name", [*FOLDED, *CALLED])
def test_the_result_is_that_of_calling_the_layers(name, form, training):
    config, dynamic = (
        CONFIG.replace(layout="padded") if form == "padded" else CONFIG,
        form == "dynamic",
    )
    module, points = (
        randomize_parameters(gp.nn.PillarEncoder(config, (16, 8), dynamic)),
        make_clouds(50, 0, 7),
    )
    reference = Padded(module.pfn_layers, config, dynamic, torch.float32)
    for network in (module, reference):
        (FOLDED | CALLED)[name](network.pfn_layers[0])
        network.train(training)
    assert (read_layers(module.pfn_layers, points[0]) is None) == (name in CALLED)
    out = module(gp.voxelize(points, config) if form == "voxels" else points)
    actual = run_step(module, out.features[out.num_points > 0])
    assert_close(actual, run_step(reference, reference(points)), 1e-4)


@pytest.mark.parametrize("name", ["bias", "linear hook"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_backends_write_the_same_canvas(triton_backend, name, dynamic):
    modules = [
        randomize_parameters(gp.nn.PillarEncoder(CONFIG, (8,), dynamic, "nhwc")) for _ in range(2)
    ]
    for module in modules:
        (FOLDED | CALLED)[name](module.pfn_layers[0])
    modules[1].to(triton_backend.device).backend = "triton"
    (points,) = make_clouds(20)
    actual = run_step(modules[1], modules[1](points.to(triton_backend.device)))
    assert_close(actual, run_step(modules[0], modules[0](points)), 1e-4)


def test_a_framework_layer_only_holds_the_submodules():
    module, points = randomize_parameters(gp.nn.PillarEncoder(CONFIG, (8,))).eval(), make_clouds(50)
    expected, holder = module(points).features, type("PFNLayer", (nn.Module,), {})()
    holder.linear, holder.norm = module.pfn_layers[0].children()
    module.pfn_layers[0] = holder
    assert torch.equal(module(points).features, expected)
    holder.linear.register_forward_hook(lambda *_: None)
    assert_close([module(points).features], [expected])
    holder.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="a hook on a PFNLayer"):
        module(points)


def test_a_layer_of_the_wrong_size_is_refused():
    for name, create, message in (
        ("norm", lambda: nn.BatchNorm1d(4), r"got \[8, 10\] and \[4\]"),
        ("linear", lambda: nn.Linear(12, 8), "takes 12 inputs"),
    ):
        module = gp.nn.PillarEncoder(CONFIG, (8,))
        replace(name, create)(module.pfn_layers[0])
        with pytest.raises(ValueError, match=message):
            module(make_clouds(9))
