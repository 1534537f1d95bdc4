"""Run OpenPCDet without compiling its extensions. Import this before `pcdet`."""

from types import ModuleType, SimpleNamespace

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
from gpu_prep.plugins.openpcdet import (
    augmentation,
    detection,
    extensions,
    loader,
    pillars,
    processing,
    reading,
    scatter_functions,
    targets,
    verified_revision,
)

_BUILD_HINT = "Build OpenPCDet's extensions with `python setup.py develop` in its checkout."
_EVALUATION_MODULES = (
    "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou",
    "pcdet.datasets.once.once_eval.iou_utils",
)
# Each step's method, relative to `pcdet`, and the factory of its fast path.
_FAST_PATHS: dict[str, tuple[str, fast_paths.FastPathFactory]] = {
    "sweeps": (
        "datasets.nuscenes.nuscenes_dataset:NuScenesDataset.get_lidar_with_sweeps",
        lambda *_: reading.merge_sweeps,
    ),
    "camera view filter": (
        "datasets.kitti.kitti_dataset:KittiDataset.__getitem__",
        reading.select_view_filter,
    ),
    "augmentation": (
        "datasets.augmentor.data_augmentor:DataAugmentor.forward",
        augmentation.FusedAugmentor,
    ),
    "feature selection": (
        "datasets.processor.point_feature_encoder:PointFeatureEncoder.forward",
        processing.select_feature_encoder,
    ),
    "processing": (
        "datasets.processor.data_processor:DataProcessor.forward",
        processing.Processor,
    ),
    "pillar encoder": (
        "models.backbones_3d.vfe.pillar_vfe:PillarVFE.forward",
        pillars.create_pillar_encoder,
    ),
    "dynamic pillar encoder": (
        "models.backbones_3d.vfe.dynamic_pillar_vfe:DynamicPillarVFE.forward",
        pillars.create_dynamic_pillar_encoder,
    ),
    "scatter": (
        "models.backbones_2d.map_to_bev.pointpillar_scatter:PointPillarScatter.forward",
        lambda *_: pillars.scatter_pillars,
    ),
    "anchor targets": (
        "models.dense_heads.target_assigner.axis_aligned_target_assigner"
        ":AxisAlignedTargetAssigner.assign_targets",
        targets.AnchorAssigner,
    ),
    "center targets": (
        "models.dense_heads.center_head:CenterHead.assign_targets",
        targets.CenterAssigner,
    ),
    "center decoding": (
        "models.dense_heads.center_head:CenterHead.generate_predicted_boxes",
        detection.select_center_decoder,
    ),
}


def _install_stand_ins() -> None:
    for name, members in extensions.EXTENSIONS.items():
        stand_ins.install_extension(f"pcdet.ops.{name}", members, _BUILD_HINT)
    # setup.py writes this module.
    stand_ins.install_fallback("pcdet.version", {"__version__": "0.6.0"}, _BUILD_HINT)
    stand_ins.install_fallback(
        "torch_scatter", scatter_functions.MEMBERS, "Install it with `pip install torch-scatter`."
    )
    # OpenPCDet imports these two unconditionally, although few configs use them.
    stand_ins.install_fallback("SharedArray", {}, "Install it with `pip install SharedArray`.")
    stand_ins.install_fallback(
        "pcdet.datasets.argo2.argo2_dataset", {}, "Argoverse 2 needs av2, pandas and kornia<0.7."
    )
    for name in _EVALUATION_MODULES:
        installation.install_evaluation_iou(name, verified_revision.get_digests)
    if not sparse_convolution.install_spconv():
        hint = sparse_convolution.INSTALL_HINT
        members = {"__version__": sparse_convolution.API_VERSION, "constants": SimpleNamespace()}
        members["conv"] = stand_ins.create_stand_in("spconv.conv", {}, hint)
        stand_ins.install_fallback("spconv", members, hint)


def _log_model_fallbacks(module: ModuleType) -> None:
    """After each detector is built, log its encoder, scatter and head if they have no fast path."""
    template = getattr(module, "Detector3DTemplate", None)
    if (original := getattr(template, "build_networks", None)) is None:
        return

    def build_networks(detector: object, *args: object, **kwargs: object) -> object:
        modules = original(detector, *args, **kwargs)
        for name in ("vfe", "map_to_bev_module", "dense_head"):
            part = getattr(detector, name, None)
            part = getattr(part, "target_assigner", part)
            if part is not None and not fast_paths.get_fast_paths(part):
                decisions.decide(type(part).__name__, "it has no fast path")
        return modules

    fast_paths.wrap_function(template, "build_networks", build_networks)


def _activate() -> None:
    import_hooks.require_not_imported(__name__, "pcdet.ops", "pcdet.datasets", "pcdet.models")
    decisions.are_fast_paths_enabled()  # validates the variable
    compatibility.restore_numpy_aliases()
    compatibility.allow_checkpoint_types()
    compatibility.restore_local_rank_option()
    _install_stand_ins()
    for step, (definition, factory) in _FAST_PATHS.items():
        installation.install_fast_path(
            step, f"pcdet.{definition}", factory, verified_revision.get_digests
        )
    for module_name, callback in (
        ("pcdet.datasets", loader.install_loader),
        ("pcdet.datasets.dataset", loader.allow_ragged_image_settings),
        ("pcdet.datasets.processor.data_processor", processing.install_voxel_generator),
        ("pcdet.models.model_utils.model_nms_utils", detection.install_nms),
        ("pcdet.models.detectors.detector3d_template", _log_model_fallbacks),
    ):
        import_hooks.call_after_import(module_name, callback)
    child_processes.propagate_plugin("openpcdet")


_activate()
