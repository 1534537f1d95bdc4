"""Run mmdetection3d on mmcv-lite, with nothing compiled. Import this before `mmdet3d`."""

import importlib.util

from gpu_prep.plugins import (
    child_processes,
    compatibility,
    decisions,
    fast_paths,
    import_hooks,
    installation,
    sparse_convolution,
    stand_ins,
)
from gpu_prep.plugins.mmdet3d import (
    box_ops,
    checkpoints,
    detection,
    focal_loss,
    pillars,
    targets,
    transforms,
    verified_revision,
    voxel_ops,
)

_BUILD_HINT = "Replace mmcv-lite with a build of mmcv: `pip install 'mmcv<2.2' --no-binary mmcv`."
_EVALUATION_MODULE = "mmdet3d.evaluation.functional.kitti_utils.rotate_iou"
# mmdetection3d imports these unconditionally, although only one dataset needs each.
_DATASET_PACKAGES = {"nuscenes": "nuscenes-devkit", "lyft_dataset_sdk": "lyft_dataset_sdk"}
_LOADING = "mmdet3d.datasets.transforms.loading"
_TRANSFORMS = "mmdet3d.datasets.transforms.transforms_3d"
_ANCHOR_HEAD = "mmdet3d.models.dense_heads.anchor3d_head:Anchor3DHead"
_CENTER_HEAD = "mmdet3d.models.dense_heads.centerpoint_head:CenterHead"
# Each step's method, and the factory of its fast path. A transform's step is its class name.
_FAST_PATHS: dict[str, tuple[str, fast_paths.FastPathFactory]] = {
    name: (f"{module}:{name}.transform", factory)
    for module, name, factory in (
        (_LOADING, "LoadPointsFromFile", transforms.select_point_loader),
        (_LOADING, "LoadPointsFromMultiSweeps", transforms.select_sweep_merger),
        (_TRANSFORMS, "ObjectSample", lambda *_: transforms.paste_objects),
        (_TRANSFORMS, "GlobalRotScaleTrans", transforms.select_affine_transform),
        (_TRANSFORMS, "PointsRangeFilter", lambda *_: transforms.crop_points),
        (_TRANSFORMS, "PointShuffle", lambda *_: transforms.shuffle_points),
    )
} | {
    "DataBaseSampler": (
        "mmdet3d.datasets.transforms.dbsampler:DataBaseSampler.sample_class_v2",
        lambda *_: transforms.sample_objects,
    ),
    "batched voxelization": (
        "mmdet3d.models.data_preprocessors.data_preprocessor:Det3DDataPreprocessor.voxelize",
        pillars.select_voxelizer,
    ),
    "PillarFeatureNet": (
        "mmdet3d.models.voxel_encoders.pillar_encoder:PillarFeatureNet.forward",
        pillars.create_pillar_feature_net,
    ),
    "HardVFE": (
        "mmdet3d.models.voxel_encoders.voxel_encoder:HardVFE.forward",
        pillars.create_hard_vfe,
    ),
    "DynamicScatter": (
        "mmcv.ops.scatter_points:DynamicScatter.forward",
        lambda *_: pillars.reduce_points,
    ),
    "PointPillarsScatter": (
        "mmdet3d.models.middle_encoders.pillar_scatter:PointPillarsScatter.forward",
        lambda *_: pillars.scatter_pillars,
    ),
    "anchor generation": (f"{_ANCHOR_HEAD}.get_anchors", targets.AnchorCache),
    "anchor targets": (f"{_ANCHOR_HEAD}.anchor_target_3d", targets.AnchorAssigner),
    "center targets": (f"{_CENTER_HEAD}.get_targets", targets.select_center_assigner),
    "center decoding and NMS": (f"{_CENTER_HEAD}.predict_by_feat", detection.select_center_decoder),
}


def _install_stand_ins() -> None:
    hint = _BUILD_HINT
    if not sparse_convolution.install_spconv():  # mmdetection3d then calls mmcv's own
        hint = f"{hint} {sparse_convolution.INSTALL_HINT}"
    members = box_ops.MEMBERS | focal_loss.MEMBERS | voxel_ops.MEMBERS
    stand_ins.install_extension("mmcv._ext", members, hint)
    installation.install_evaluation_iou(_EVALUATION_MODULE, verified_revision.get_digests)
    for package, distribution in _DATASET_PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            for name in (package, f"{package}.*"):
                hint = f"Install it with `pip install {distribution}`."
                stand_ins.install_fallback(name, {"__path__": []}, hint)


def _activate() -> None:
    import_hooks.require_not_imported(__name__, "mmcv.ops", "mmdet3d.structures")
    decisions.are_fast_paths_enabled()  # validates the variable
    compatibility.restore_numpy_aliases()
    compatibility.allow_checkpoint_types()
    _install_stand_ins()
    for step, (definition, factory) in _FAST_PATHS.items():
        installation.install_fast_path(step, definition, factory, verified_revision.get_digests)
    for module_name, callback in (
        ("mmengine.config.config", checkpoints.allow_config_dict),
        ("mmengine.logging.history_buffer", checkpoints.allow_history_buffer),
        ("mmdet3d.datasets.det3d_dataset", transforms.install_fallback_log),
        ("mmdet3d.models.layers.box3d_nms", detection.install_multiclass_nms),
    ):
        import_hooks.call_after_import(module_name, callback)
    child_processes.propagate_plugin("mmdet3d")


_activate()
