import copy

import pytest
import torch
from torch.autograd import forward_ad

import gpu_prep as gp
from gpu_prep.core import memory
from tests.support.backends import assert_same
from tests.support.padded import (
    CONFIG,
    Padded,
    assert_close,
    make_clouds,
    randomize_parameters,
    run_step,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RAW = CONFIG.replace(encoding="raw")


def create_encoder(channels=(8,), config=CONFIG, **options):
    return randomize_parameters(gp.nn.PillarEncoder(config, channels, **options))


def get_used_features(out):
    return out.features[out.num_points > 0]


@pytest.mark.parametrize(
    ("form", "channels", "training"),
    [
        ("packed", (8,), True),
        ("packed", (16, 8), False),
        ("packed", (16, 16, 8), True),
        ("padded", (8,), False),
        ("padded", (16, 8), True),
        ("dynamic", (8,), True),
        ("dynamic", (16, 8), True),
        ("dynamic", (16, 16, 8), False),
    ],
    ids=str,
)
def test_it_follows_the_padded_network(backend, form, channels, training):
    config, dynamic = CONFIG.replace(layout=form.replace("dynamic", "flat")), form == "dynamic"
    module = create_encoder(channels, config, dynamic=dynamic, backend=backend.name).train(training)
    reference, points = Padded(module.pfn_layers, config, dynamic), make_clouds(50, 0, 7)
    device_points, again = (
        [p.to(backend.device) for p in points],
        copy.deepcopy(module).to(backend.device),
    )
    actual = run_step(module, get_used_features(module.to(backend.device)(device_points)))
    assert_close(actual, run_step(reference, reference(points)))
    assert all(map(torch.equal, actual, run_step(again, get_used_features(again(device_points)))))


def test_eval_is_the_function_with_the_norm_folded_in():
    module, layers = create_encoder((16, 8)).eval(), []
    for layer in copy.deepcopy(module).double().pfn_layers:
        scale = layer.norm.weight / (layer.norm.running_var + 1e-3).sqrt()
        bias = layer.norm.bias - layer.norm.running_mean * scale
        layers.append(((layer.linear.weight * scale[:, None]).float(), bias.float()))
    assert_same(module(make_clouds(50)), gp.encode_pillars(make_clouds(50), CONFIG, layers))


def test_the_state_dict_is_the_frameworks():
    state = gp.nn.PillarEncoder(CONFIG, (64, 64)).state_dict()
    norm = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    keys = "linear.weight", *(f"norm.{key}" for key in norm)
    assert list(state) == [f"pfn_layers.{i}.{key}" for i in range(2) for key in keys]
    assert [state[f"pfn_layers.{i}.linear.weight"].shape for i in range(2)] == [(32, 10), (64, 64)]
    with pytest.raises(ValueError, match="use encoding decorate"):
        gp.nn.PillarEncoder(CONFIG.replace(encoding="raw"), (64, 64)).load_state_dict(state)


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: norm.eval().requires_grad_(False),
        lambda norm: torch.nn.BatchNorm1d(8, momentum=None),
        lambda norm: torch.nn.BatchNorm1d(8, affine=False, track_running_stats=False).eval(),
    ],
    ids=["frozen", "cumulative", "bare"],
)
def test_other_norms(change):
    module = create_encoder((16, 8))
    module.pfn_layers[0].norm = change(module.pfn_layers[0].norm)
    reference = Padded(module.pfn_layers, CONFIG)
    for points in (make_clouds(50), make_clouds(9)):
        assert_close(
            run_step(module, module(points).features), run_step(reference, reference(points))
        )


@pytest.mark.parametrize(
    ("form", "channels"), [("packed", (8,)), ("padded", (16, 8)), ("dynamic", (16, 8))], ids=str
)
@pytest.mark.parametrize("size", [0, 1])
def test_tiny_batches(backend, size, form, channels):
    config, dynamic = CONFIG.replace(layout=form.replace("dynamic", "flat")), form == "dynamic"
    module = create_encoder(channels, config, dynamic=dynamic, backend=backend.name)
    reference, before = (
        Padded(module.pfn_layers, config),
        module.pfn_layers[0].norm.running_var.clone(),
    )
    actual = run_step(
        module,
        get_used_features(module.to(backend.device)(make_clouds(size)[0].to(backend.device))),
    )
    assert actual[0].shape == (size, 8) and all(tensor.isfinite().all() for tensor in actual)
    assert all(parameter.grad is not None for parameter in module.parameters())
    if size and not dynamic:
        assert_close(actual, run_step(reference, reference(make_clouds(size))), 1e-4)
    else:
        assert torch.equal(module.pfn_layers[0].norm.running_var.cpu(), before)


INT8 = {
    "dtype": "int8",
    "quantization": gp.Quantization(scale=0.07, zero_point=-3, rounding="toward-zero"),
}


@pytest.mark.parametrize(
    ("encoder_changes", "voxel_changes"),
    [
        ({}, {"encoding": "raw"}),
        ({}, {"encoding": "raw", "layout": "padded"}),
        ({}, {"encoding": "raw", "layout": "flat"}),
        ({}, {"layout": "ctm"}),
        ({"max_points_per_voxel": 40, "voxel_size": (4, 4, 1)}, {"encoding": "raw"}),
        (INT8, {}),
        (INT8, {"dtype": "float32", "quantization": None, "encoding": "raw"}),
        ({"dtype": "bfloat16"}, {"dtype": "float32"}),
        ({"max_voxels": 5}, {"max_voxels": 16}),
        ({"max_voxels": 5}, {"max_voxels": 16, "layout": "padded"}),
        ({"max_voxels": 5}, {"max_voxels": 16, "layout": "flat"}),
    ],
    ids=str,
)
def test_voxels_give_the_bytes_of_their_points(backend, encoder_changes, voxel_changes):
    config, points = CONFIG.replace(**encoder_changes), make_clouds(50, 0, 7)
    module = create_encoder(config=config, canvas="nchw").eval().requires_grad_(False)
    expected, voxels = module(points), gp.VoxelCollate(config.replace(**voxel_changes))(points)
    module.to(backend.device).backend = backend.name
    assert_same(module(voxels.to(backend.device)), expected)


def test_collated_points_give_the_bytes_of_their_clouds(backend):
    module, points = create_encoder(canvas="nchw").eval(), make_clouds(50, 0, 7)
    expected = module(points)
    module.to(backend.device).backend = backend.name
    assert_same(module(gp.PointCollate()(points).to(backend.device)), expected)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_voxels_past_max_voxels_are_counted_as_dropped(layout):
    config = CONFIG.replace(max_voxels=5, max_points_per_voxel=50, layout=layout)
    module, points = create_encoder(config=config).eval(), make_clouds(50, 0, 4)
    assert_same(module(gp.voxelize(points, config.replace(max_voxels=16))), module(points))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("size", [0, 50])
def test_a_canvas_has_the_gradients_of_its_pillars(backend, layout, size):
    module, points = (
        create_encoder(canvas=layout, backend=backend.name),
        make_clouds(size, size // 7),
    )
    reference = Padded(module.pfn_layers, CONFIG)
    canvas = module.to(backend.device)([cloud.to(backend.device) for cloud in points])
    # The transposition gives the canvas a gradient that is not contiguous.
    actual = run_step(module, canvas.transpose(1, 2).contiguous())
    if not size:
        assert not any(tensor.any() for tensor in actual[:4])
        return
    voxels = gp.voxelize(points, CONFIG)
    features = reference(points).float()
    canvas = gp.pillar_scatter(features, voxels.coordinates, voxels.count, 4, 4, layout=layout)
    assert_close(actual, run_step(reference, canvas.transpose(1, 2).contiguous()))


def test_crowded_dynamic_pillars_train(backend):
    config, points = CONFIG.replace(voxel_size=(4, 2, 1)), make_clouds(170, 3)
    module = create_encoder((16, 8), config, dynamic=True, backend=backend.name)
    reference = Padded(module.pfn_layers, config, dynamic=True)
    features = module.to(backend.device)([cloud.to(backend.device) for cloud in points]).features
    assert_close(run_step(module, features), run_step(reference, reference(points)))


def test_wide_layers_train(backend):
    """Each width spans several blocks of the kernels, and is no multiple of their vectors."""
    module, points = create_encoder((2 * 67, 35), backend=backend.name), make_clouds(9)
    reference = Padded(module.pfn_layers, CONFIG)
    features = module.to(backend.device)(points[0].to(backend.device)).features
    assert_close(run_step(module, features), run_step(reference, reference(points)))


def test_statistics_of_a_column_far_from_zero(backend):
    points = [cloud + torch.tensor([0, 0, 0, 3000.0]) for cloud in make_clouds(50)]
    module = create_encoder(dynamic=True, backend=backend.name)
    module.pfn_layers[0].norm.momentum = 1.0
    reference = Padded(module.pfn_layers, CONFIG, dynamic=True)
    module.to(backend.device)(points[0].to(backend.device)), reference(points)
    actual, expected = (network.pfn_layers[0].norm.running_var for network in (module, reference))
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=0)


def test_training_does_not_depend_on_the_threads():
    config, results = CONFIG.replace(voxel_size=(0.05, 0.05, 1), max_voxels=9000), []
    for threads in (1, 3, None):
        gp.set_num_threads(threads)
        module = create_encoder((16, 8), config)
        results.append(run_step(module, module(make_clouds(90_000)).features))
    assert all(map(torch.equal, *results[:2]))


def test_eval_never_uses_a_stale_fold(backend):
    module = create_encoder(backend=backend.name).eval().to(backend.device)
    (layer,), points = module.pfn_layers, make_clouds(9)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for change in (
        lambda: None,
        optimizer.step,
        lambda: module.load_state_dict(randomize_parameters(create_encoder(), seed=1).state_dict()),
        lambda: layer.linear.weight.data.mul_(2),
        lambda: layer.norm.running_var.data.add_(1),
    ):
        change()
        features = module(points[0].to(backend.device)).features
        features.sum().backward()
        assert_close([features.cpu()], [Padded(module.pfn_layers, CONFIG).eval()(points)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_parameters_of_another_dtype(backend, dtype):
    module, points = create_encoder(backend=backend.name).to(dtype), make_clouds(50)
    reference = Padded(module.pfn_layers, CONFIG)
    features = module.to(backend.device)(points[0].to(backend.device)).features
    assert features.dtype == dtype
    tolerance = 2e-2 if dtype == torch.bfloat16 else 2e-5
    assert_close(run_step(module, features), run_step(reference, reference(points)), tolerance)


def test_anomaly_detection_finds_nothing_in_unused_capacity(monkeypatch):
    module = create_encoder((16, 8), CONFIG.replace(layout="padded"))
    allocate = memory.empty

    def allocate_nan(shape, dtype):
        array = allocate(shape, dtype)
        array.reshape(-1).view("u1")[:] = 255
        return array

    monkeypatch.setattr(memory, "empty", allocate_nan)
    with torch.autograd.set_detect_anomaly(True):
        assert all(
            tensor.isfinite().all() for tensor in run_step(module, module(make_clouds(9)).features)
        )


def test_unsupported_derivatives_are_refused():
    module, (points,) = create_encoder(), make_clouds(9)
    weight = module.pfn_layers[0].linear.weight
    with pytest.raises(RuntimeError, match="second-order"):
        torch.autograd.grad(module(points).features.square().sum(), weight, create_graph=True)
    with forward_ad.dual_level():
        dual = {"pfn_layers.0.linear.weight": forward_ad.make_dual(weight, torch.ones_like(weight))}
        with pytest.raises(ValueError, match="forward-mode"):
            torch.func.functional_call(module, dual, (points,))
        with pytest.raises(ValueError, match="forward-mode"):
            module(forward_ad.make_dual(points, torch.ones_like(points)))


def test_narrow_voxels_are_widened():
    module, exact = create_encoder().eval(), gp.voxelize(make_clouds(50), CONFIG)
    quantization = gp.Quantization(scale=1 / 16, zero_point=-30)
    for changes in ({"dtype": "bfloat16"}, {"dtype": "int8", "quantization": quantization}):
        voxels = gp.voxelize(make_clouds(50), CONFIG.replace(**changes))
        values = voxels.features.float()
        exact.features.copy_((values + 30) / 16 if voxels.quantization else values)
        assert_same(module(voxels), module(exact))


def test_mistakes_are_named():
    voxels = gp.voxelize(make_clouds(50), CONFIG)
    for module, inputs, message in (
        (
            create_encoder(config=CONFIG.replace(max_points_per_voxel=5)),
            voxels,
            "max_points_per_voxel = 4",
        ),
        (
            create_encoder(config=CONFIG.replace(encoding="decorate-legacy")),
            voxels,
            "encoding = decorate",
        ),
        (
            create_encoder(config=RAW.replace(max_voxels=2, overflow="merge")),
            gp.voxelize(make_clouds(9), RAW),
            "max_voxels = 14",
        ),
        (create_encoder(dynamic=True), voxels, "needs the points"),
        (create_encoder().to("meta"), make_clouds(3), "the module is on meta"),
        (
            create_encoder(),
            create_encoder().requires_grad_(False)(voxels),
            "must match|match the voxels|must be",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            module(inputs)
    with pytest.raises(ValueError, match="even"):
        create_encoder((7, 8))


@pytest.mark.parametrize("channels", [(8,), (16, 8)], ids=str)
def test_autocast_only_narrows_the_result(channels):
    module, points = create_encoder(channels).to(DEVICE), [c.to(DEVICE) for c in make_clouds(50)]
    plain = copy.deepcopy(module)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = run_step(module, module(points).features)
    assert all(map(torch.equal, actual, run_step(plain, plain(points).features.bfloat16())))


@pytest.mark.parametrize(
    ("layout", "channels", "inputs", "compiler"),
    [
        ("packed", (8,), False, "inductor"),
        ("packed", (16, 8), True, "aot_eager"),
        ("padded", (16, 8), False, "aot_eager"),
    ],
)
def test_training_compiles_whole(layout, channels, inputs, compiler):
    torch.compiler.reset()
    device = "cpu" if compiler == "inductor" else DEVICE  # it only compiles the fold, not our ops
    module = create_encoder(channels, CONFIG.replace(layout=layout), canvas="nchw").to(device)
    plain, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, backend=compiler)
    for sizes in ((50, 9), (31, 20)):
        points = [cloud.to(device) for cloud in make_clouds(*sizes)]
        points = gp.voxelize(points, CONFIG) if inputs else points
        assert_close(run_step(module, compiled(points)), run_step(plain, plain(points)))
