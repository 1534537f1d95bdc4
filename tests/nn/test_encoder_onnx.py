"""An exported encoder gives what eager mode gives, and the encoder what trained graphs give."""

import numpy as np
import pytest
import torch

import gpu_prep as gp
from tests.support.onnx import export
from tests.support.padded import CONFIG, assert_close, make_clouds, randomize_parameters

INT8 = {"dtype": "int8", "quantization": gp.Quantization(scale=0.125, zero_point=-3)}


def create_encoder(config=CONFIG, **options):
    return (
        randomize_parameters(gp.nn.PillarEncoder(config, (16, 8), **options))
        .eval()
        .requires_grad_(False)
    )


class FromArrays(torch.nn.Module):
    def __init__(self, encoder, voxels):
        super().__init__()
        self.encoder, self.voxels = encoder, voxels

    def forward(self, *arrays):
        return self.encoder(self.voxels.with_arrays([*arrays, self.voxels.dropped]))


def assert_exports(module, tensors, expected, path, dynamo=False, opset=18):
    arrays = [tensor.numpy() for tensor in tensors]
    actual = export(module, arrays, path / "net.onnx", dynamo, opset)(*arrays)
    assert_close([torch.from_numpy(actual)], [expected.detach()])


@pytest.mark.parametrize(
    ("changes", "dynamo", "opset"),
    [({}, True, 18), ({"layout": "padded"}, False, 11), ({"layout": "padded"} | INT8, False, 18)],
)
def test_features_export_as_the_padded_network(tmp_path, changes, dynamo, opset):
    module = create_encoder(CONFIG.replace(**changes))
    voxels = gp.voxelize(make_clouds(50, 4), module.config)
    assert_exports(module, [voxels.features], module(voxels).features, tmp_path, dynamo, opset)


@pytest.mark.parametrize(
    ("changes", "dynamo"), [({}, True), ({"encoding": "decorate-xy-legacy"} | INT8, False)]
)
def test_raw_voxels_export_to_the_canvas(tmp_path, changes, dynamo):
    voxels = gp.voxelize(make_clouds(50, 4), CONFIG.replace(encoding="raw", layout="padded"))
    model = FromArrays(create_encoder(CONFIG.replace(**changes), canvas="nchw"), voxels)
    tensors = list(voxels.arrays().values())[:4]
    assert_exports(model, tensors, model(*tensors), tmp_path, dynamo)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_drop_in_exports_zeros_for_a_voxel_with_no_points(tmp_path, opset):
    module = randomize_parameters(gp.compat.PillarFeatureNet(4, [8])).eval()
    voxels = gp.voxelize(make_clouds(50), CONFIG.replace(encoding="raw"))
    voxels.num_points[:2] = torch.tensor([0, 1])
    tensors = voxels.features, voxels.num_points, voxels.coordinates
    expected = module(*tensors)
    assert not expected[0].any()
    assert_exports(module, tensors, expected, tmp_path, opset=opset)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"canvas": "nchw"}, "canvas='nchw' needs coordinates"),
        ({}, {"dynamic": True}, "dynamic=True"),
        ({"encoding": "raw", "layout": "padded"}, {}, "which pillars are unused"),
    ],
)
def test_an_export_that_would_differ_is_refused(tmp_path, changes, options, message):
    module = create_encoder(CONFIG.replace(**changes), **options)
    features = gp.voxelize(make_clouds(9), module.config).features.numpy()
    with pytest.raises(ValueError, match=message):
        export(module, [features], tmp_path / "net.onnx", dynamo=False)


def load_graph(path):
    """A session, and the graph's weights by name."""
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    weights = {i.name: onnx.numpy_helper.to_array(i) for i in onnx.load(path).graph.initializer}
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), weights


def read_cloud(directory, pattern, config):
    return np.fromfile(min(directory.glob(pattern)), "f4").reshape(-1, len(config.columns))


def test_the_trained_centerpoint_network(real_data):
    session, weights = load_graph(real_data / "trained/centerpoint_nuscenes_pfe.onnx")
    config = gp.load_config("centerpoint-nuscenes", encoding="decorate-xy", max_voxels=5268)
    state = {name: value for name, value in weights.items() if ".norm." in name}
    state |= {f"pfn_layers.{i}.linear.weight": weights[n].T for i, n in enumerate(("48", "53"))}
    module = gp.nn.PillarEncoder(config, (64, 64)).eval()
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    cloud = read_cloud(real_data, "nuscenes/10sweeps*", config)
    (expected,) = session.run(None, {"input.1": gp.voxelize(cloud, config).features})
    assert_close([module(torch.from_numpy(cloud)).features], [torch.from_numpy(expected)])


def test_the_trained_kitti_network(real_data):
    session, weights = load_graph(real_data / "trained/pointpillars_kitti_pfn.onnx")
    config = gp.load_config("pointpillars-kitti", max_voxels=12000, layout="padded")
    cloud = read_cloud(real_data, "kitti/fov_*", config)
    voxels = gp.voxelize(cloud, config.replace(encoding="decorate"))
    features = voxels.features.copy()
    features[..., :2] = features[..., 7:9]
    mask = np.float32(np.arange(32) < voxels.num_points[..., None])[..., None]
    (expected,) = session.run(None, {"pillar_features": features, "pillar_mask": mask})
    layers = [(weights["onnx::Conv_50"][..., 0], weights["onnx::Conv_51"])]
    actual = gp.encode_pillars(cloud, config.replace(encoding="decorate-xy-legacy"), layers)
    used = voxels.num_points > 0
    assert_close([torch.from_numpy(actual.features[used])], [torch.from_numpy(expected[used])])
