"""The framework code that each step replaces or relies on, at OpenPCDet commit 233f849.

Definitions are named relative to `pcdet`, with the digests of `revisions.compute_digest`.
"""
# ruff: noqa: E501

DIGESTS = {
    "sweeps": {
        "datasets.nuscenes.nuscenes_dataset:NuScenesDataset.get_lidar_with_sweeps": "849ff201a59d",
        "datasets.nuscenes.nuscenes_dataset:NuScenesDataset.get_sweep": "a02dea4efdd5",
    },
    "camera view filter": {
        "datasets.kitti.kitti_dataset:KittiDataset.__getitem__": "818d8a8f4064",
        "datasets.kitti.kitti_dataset:KittiDataset.get_fov_flag": "03bc2c0a6d92",
        "utils.calibration_kitti:Calibration.lidar_to_rect": "72ce13755ab4",
        "utils.calibration_kitti:Calibration.rect_to_img": "457a5622962e",
    },
    "augmentation": {
        "datasets.augmentor.data_augmentor:DataAugmentor.forward": "0d5ce192cac5",
    },
    "gt_sampling": {
        "datasets.augmentor.database_sampler:DataBaseSampler.__call__": "08a74625bd0b",
        "datasets.augmentor.database_sampler:DataBaseSampler.add_sampled_boxes_to_scene": "259988ea2ba3",
        "utils.box_utils:enlarge_box3d": "824ddcdf001f",
        "utils.box_utils:remove_points_in_boxes3d": "73be09a9ccf1",
    },
    "random_world_flip": {
        "datasets.augmentor.data_augmentor:DataAugmentor.random_world_flip": "2debf41f9ebc",
        "datasets.augmentor.augmentor_utils:random_flip_along_x": "155abcce707d",
        "datasets.augmentor.augmentor_utils:random_flip_along_y": "d3d9ff40c149",
    },
    "random_world_rotation": {
        "datasets.augmentor.data_augmentor:DataAugmentor.random_world_rotation": "88979de456ca",
        "datasets.augmentor.augmentor_utils:global_rotation": "f85da3804681",
        "utils.common_utils:rotate_points_along_z": "a9521e3f0ab7",
    },
    "random_world_scaling": {
        "datasets.augmentor.data_augmentor:DataAugmentor.random_world_scaling": "06b3896ca1a7",
        "datasets.augmentor.augmentor_utils:global_scaling": "ae6582711301",
        "datasets.augmentor.augmentor_utils:global_scaling_with_roi_boxes": "6ad9dd22ee17",
    },
    "random_world_translation": {
        "datasets.augmentor.data_augmentor:DataAugmentor.random_world_translation": "99701c0066eb",
    },
    "feature selection": {
        "datasets.processor.point_feature_encoder:PointFeatureEncoder.forward": "b94fcf6ab226",
        "datasets.processor.point_feature_encoder:PointFeatureEncoder.absolute_coordinates_encoding": "4fa48c1bd650",
    },
    "processing": {
        "datasets.processor.data_processor:DataProcessor.forward": "73bdade822e7",
    },
    "mask_points_and_boxes_outside_range": {
        "datasets.processor.data_processor:DataProcessor.mask_points_and_boxes_outside_range": "90e8607a9897",
        "utils.common_utils:mask_points_by_range": "e58e84343ea6",
    },
    "shuffle_points": {
        "datasets.processor.data_processor:DataProcessor.shuffle_points": "3e1998bfee80",
    },
    "transform_points_to_voxels": {
        "datasets.processor.data_processor:DataProcessor.transform_points_to_voxels": "57cded8159bb",
        "datasets.processor.data_processor:VoxelGeneratorWrapper": "b08d2fabad79",
    },
    "transform_points_to_voxels_placeholder": {
        "datasets.processor.data_processor:DataProcessor.transform_points_to_voxels_placeholder": "9c21da18eb8c",
    },
    "voxelization on the GPU": {
        "datasets.dataset:DatasetTemplate.prepare_data": "2bbf7fd05e51",
        "datasets.dataset:DatasetTemplate.collate_batch": "c083cbb9ff49",
        "models:load_data_to_gpu": "2f09954795e5",
    },
    "datasets": {
        "datasets.argo2.argo2_dataset:Argo2Dataset.__getitem__": "3d357b0e26c9",
        "datasets.custom.custom_dataset:CustomDataset.__getitem__": "1b456371a1ac",
        "datasets.kitti.kitti_dataset:KittiDataset.__getitem__": "818d8a8f4064",
        "datasets.lyft.lyft_dataset:LyftDataset.__getitem__": "2d557842793d",
        "datasets.nuscenes.nuscenes_dataset:NuScenesDataset.__getitem__": "e415fbdbb779",
        "datasets.once.once_dataset:ONCEDataset.__getitem__": "aa1795e332ef",
        "datasets.waymo.waymo_dataset:WaymoDataset.__getitem__": "1b19e63bcac6",
    },
    "pillar encoder": {
        "models.backbones_3d.vfe.pillar_vfe:PFNLayer.__init__": "23b4ed9c029c",
        "models.backbones_3d.vfe.pillar_vfe:PFNLayer.forward": "c339595bcab0",
        "models.backbones_3d.vfe.pillar_vfe:PillarVFE.__init__": "2dcca4325b90",
        "models.backbones_3d.vfe.pillar_vfe:PillarVFE.forward": "32179133ddcd",
        "models.backbones_3d.vfe.pillar_vfe:PillarVFE.get_paddings_indicator": "b46b31bbda79",
    },
    "dynamic pillar encoder": {
        "models.backbones_3d.vfe.dynamic_pillar_vfe:PFNLayerV2.__init__": "726d4218bf1d",
        "models.backbones_3d.vfe.dynamic_pillar_vfe:PFNLayerV2.forward": "db1548a6eb8c",
        "models.backbones_3d.vfe.dynamic_pillar_vfe:DynamicPillarVFE.__init__": "282055139c53",
        "models.backbones_3d.vfe.dynamic_pillar_vfe:DynamicPillarVFE.forward": "4365d0dae813",
    },
    "scatter": {
        "models.backbones_2d.map_to_bev.pointpillar_scatter:PointPillarScatter.forward": "2d789cbcd6dd",
    },
    "anchor targets": {
        "models.dense_heads.target_assigner.axis_aligned_target_assigner:AxisAlignedTargetAssigner.assign_targets": "6e06fb33b172",
        "models.dense_heads.target_assigner.axis_aligned_target_assigner:AxisAlignedTargetAssigner.assign_targets_single": "fc811df1e77b",
        "utils.box_coder_utils:ResidualCoder.encode_torch": "a3caaec8f69d",
        "utils.box_utils:boxes3d_nearest_bev_iou": "81a1b3b7c199",
        "utils.box_utils:boxes3d_lidar_to_aligned_bev_boxes": "bbe77c1b188e",
        "utils.box_utils:boxes_iou_normal": "86f19f82a531",
    },
    "center targets": {
        "models.dense_heads.center_head:CenterHead.assign_targets": "5b7d4996dd1f",
        "models.dense_heads.center_head:CenterHead.assign_target_of_single_head": "4a71e0b91eb0",
        "models.model_utils.centernet_utils:gaussian_radius": "9e4c825d5845",
        "models.model_utils.centernet_utils:gaussian2D": "5c8a43195513",
        "models.model_utils.centernet_utils:draw_gaussian_to_heatmap": "5253612254d0",
    },
    "center decoding": {
        "models.dense_heads.center_head:CenterHead.generate_predicted_boxes": "b1ae1090a3a4",
        "models.model_utils.centernet_utils:decode_bbox_from_heatmap": "1730a70fbde7",
        "models.model_utils.centernet_utils:_topk": "240168e9e165",
        "models.model_utils.model_nms_utils:class_agnostic_nms": "5da33ba01a83",
        "ops.iou3d_nms.iou3d_nms_utils:nms_gpu": "00283e2edbb4",
        "ops.iou3d_nms.iou3d_nms_utils:nms_normal_gpu": "09d8b714ce0c",
    },
    "NMS": {
        "models.model_utils.model_nms_utils:class_agnostic_nms": "5da33ba01a83",
        "ops.iou3d_nms.iou3d_nms_utils:nms_gpu": "00283e2edbb4",
        "ops.iou3d_nms.iou3d_nms_utils:nms_normal_gpu": "09d8b714ce0c",
    },
    "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou": {
        "datasets.kitti.kitti_object_eval_python.rotate_iou": "26ee4fae223b",
    },
    "pcdet.datasets.once.once_eval.iou_utils": {
        "datasets.once.once_eval.iou_utils": "4ec710ee0ade",
    },
}


def get_digests(step: str) -> dict[str, str]:
    """The expected digests of a step's definitions, by their absolute names."""
    return {f"pcdet.{definition}": digest for definition, digest in DIGESTS[step].items()}
