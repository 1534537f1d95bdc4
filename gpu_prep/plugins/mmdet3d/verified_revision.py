"""The framework code that each step replaces or relies on, with `revisions.compute_digest`.

The revisions are mmdetection3d 1.4.0 (commit fe25f7a), mmdet 3.3.0 and mmcv-lite 2.1.0.
"""
# ruff: noqa: E501

DIGESTS = {
    "LoadPointsFromFile": {
        "mmdet3d.datasets.transforms.loading:LoadPointsFromFile.transform": "8578158582d1",
    },
    "LoadPointsFromMultiSweeps": {
        "mmdet3d.datasets.transforms.loading:LoadPointsFromMultiSweeps.transform": "b4bb8ed7bd3c",
        "mmdet3d.datasets.transforms.loading:LoadPointsFromMultiSweeps._remove_close": "75cd4a9a5021",
    },
    "ObjectSample": {
        "mmdet3d.datasets.transforms.transforms_3d:ObjectSample.transform": "b713d0646437",
        "mmdet3d.datasets.transforms.transforms_3d:ObjectSample.remove_points_in_boxes": "84f67b1a2445",
        "mmdet3d.structures.ops.box_np_ops:points_in_rbbox": "ad1afbcc50af",
    },
    "DataBaseSampler": {
        "mmdet3d.datasets.transforms.dbsampler:DataBaseSampler.sample_all": "7f1b1e7f5043",
        "mmdet3d.datasets.transforms.dbsampler:DataBaseSampler.sample_class_v2": "128f774127bb",
        "mmdet3d.datasets.transforms.data_augment_utils:box_collision_test": "728a6a6a9a87",
        "mmdet3d.structures.ops.box_np_ops:center_to_corner_box2d": "ccc5c7923b28",
        "mmdet3d.structures.ops.box_np_ops:corners_nd": "df16b122b81d",
    },
    "GlobalRotScaleTrans": {
        "mmdet3d.datasets.transforms.transforms_3d:GlobalRotScaleTrans.transform": "35a3f63ae6c4",
        "mmdet3d.datasets.transforms.transforms_3d:GlobalRotScaleTrans._rot_bbox_points": "0eb80aeedf79",
        "mmdet3d.datasets.transforms.transforms_3d:GlobalRotScaleTrans._scale_bbox_points": "256b9f36f588",
        "mmdet3d.datasets.transforms.transforms_3d:GlobalRotScaleTrans._trans_bbox_points": "cf78dc03c1fa",
        "mmdet3d.structures.points.base_points:BasePoints.rotate": "1543f0986b7b",
        "mmdet3d.structures.points.base_points:BasePoints.scale": "71e7ce0b574e",
        "mmdet3d.structures.points.base_points:BasePoints.translate": "4309701dacac",
    },
    "PointsRangeFilter": {
        "mmdet3d.datasets.transforms.transforms_3d:PointsRangeFilter.transform": "28a463d0dc2b",
        "mmdet3d.structures.points.base_points:BasePoints.in_range_3d": "82a25bb6fd94",
    },
    "PointShuffle": {
        "mmdet3d.datasets.transforms.transforms_3d:PointShuffle.transform": "72cdbe7b5ac4",
        "mmdet3d.structures.points.base_points:BasePoints.shuffle": "43c0cb57c205",
    },
    "batched voxelization": {
        "mmdet3d.models.data_preprocessors.data_preprocessor:Det3DDataPreprocessor": "b9ff02bec25c",
        "mmdet3d.models.data_preprocessors.voxelize:VoxelizationByGridShape.forward": "255348ccf1c9",
        "mmdet3d.models.data_preprocessors.voxelize:_Voxelization.forward": "fa687fc759c9",
    },
    "PillarFeatureNet": {
        "mmdet3d.models.voxel_encoders.pillar_encoder:PillarFeatureNet.__init__": "6ea74a86d59b",
        "mmdet3d.models.voxel_encoders.pillar_encoder:PillarFeatureNet.forward": "0c6f1c49227c",
        "mmdet3d.models.voxel_encoders.utils:PFNLayer.__init__": "bcba5ab9556c",
        "mmdet3d.models.voxel_encoders.utils:PFNLayer.forward": "717ee23a2913",
        "mmdet3d.models.layers.norm:NaiveSyncBatchNorm1d.forward": "25acad7b9b20",
        "mmdet3d.models.voxel_encoders.utils:get_paddings_indicator": "42e972561b68",
    },
    "HardVFE": {
        "mmdet3d.models.voxel_encoders.voxel_encoder:HardVFE.__init__": "8dc2ed565e14",
        "mmdet3d.models.voxel_encoders.voxel_encoder:HardVFE.forward": "af0b64b7f9b4",
        "mmdet3d.models.voxel_encoders.utils:VFELayer.__init__": "81611b1869d0",
        "mmdet3d.models.voxel_encoders.utils:VFELayer.forward": "f37d65df33e1",
        "mmdet3d.models.layers.norm:NaiveSyncBatchNorm1d.forward": "25acad7b9b20",
        "mmdet3d.models.voxel_encoders.utils:get_paddings_indicator": "42e972561b68",
    },
    "DynamicScatter": {
        "mmcv.ops.scatter_points:DynamicScatter.forward": "8a12f4bafb5b",
        "mmcv.ops.scatter_points:DynamicScatter.forward_single": "6c49a1fec2dc",
    },
    "PointPillarsScatter": {
        "mmdet3d.models.middle_encoders.pillar_scatter:PointPillarsScatter.forward": "9529b8ae8384",
        "mmdet3d.models.middle_encoders.pillar_scatter:PointPillarsScatter.forward_batch": "e36f220d861a",
    },
    "anchor generation": {
        "mmdet3d.models.dense_heads.anchor3d_head:Anchor3DHead.get_anchors": "f920b2c2410f",
        "mmdet3d.models.task_modules.anchor.anchor_3d_generator:Anchor3DRangeGenerator": "09c452217fb9",
        "mmdet3d.models.task_modules.anchor.anchor_3d_generator:AlignedAnchor3DRangeGenerator": "3a0df336f81b",
    },
    "anchor targets": {
        "mmdet3d.models.dense_heads.anchor3d_head:Anchor3DHead": "6a01f2d904d7",
        "mmdet3d.models.dense_heads.train_mixins:AnchorTrainMixin.anchor_target_3d": "188599492154",
        "mmdet3d.models.dense_heads.train_mixins:AnchorTrainMixin.anchor_target_3d_single": "781efd79b97b",
        "mmdet3d.models.dense_heads.train_mixins:AnchorTrainMixin.anchor_target_single_assigner": "90b85f42b8dc",
        "mmdet3d.models.dense_heads.train_mixins:get_direction_target": "a23aca81a060",
        "mmdet3d.models.task_modules.assigners.max_3d_iou_assigner:Max3DIoUAssigner.assign": "337d212a953f",
        "mmdet3d.models.task_modules.coders.delta_xyzwhlr_bbox_coder:DeltaXYZWLHRBBoxCoder.encode": "689f8d7b8d5e",
        "mmdet3d.models.task_modules.samplers.pseudosample:PseudoSampler.sample": "ddb081508ffb",
        "mmdet3d.structures.bbox_3d.base_box3d:BaseInstance3DBoxes.nearest_bev": "c9965f2db464",
        "mmdet3d.structures.ops.iou3d_calculator:BboxOverlapsNearest3D.__call__": "c4a821dc1564",
        "mmdet3d.structures.ops.iou3d_calculator:bbox_overlaps_nearest_3d": "c513d90781fd",
        "mmdet.models.task_modules.assigners.max_iou_assigner:MaxIoUAssigner.assign_wrt_overlaps": "610311a977d4",
    },
    "center targets": {
        "mmdet3d.models.dense_heads.centerpoint_head:CenterHead.get_targets": "78598ce07f4f",
        "mmdet3d.models.dense_heads.centerpoint_head:CenterHead.get_targets_single": "f88d030269ea",
        "mmdet3d.models.utils.gaussian:draw_heatmap_gaussian": "6fd09347b252",
        "mmdet3d.models.utils.gaussian:gaussian_2d": "14ae5117d999",
        "mmdet3d.models.utils.gaussian:gaussian_radius": "badb0d26659a",
    },
    "center decoding and NMS": {
        "mmdet3d.models.dense_heads.centerpoint_head:CenterHead.predict_by_feat": "7dc13b9bec60",
        "mmdet3d.models.dense_heads.centerpoint_head:CenterHead.get_task_detections": "e1bfb47ac388",
        "mmdet3d.models.task_modules.coders.centerpoint_bbox_coders:CenterPointBBoxCoder._topk": "28bd6302188f",
        "mmdet3d.models.task_modules.coders.centerpoint_bbox_coders:CenterPointBBoxCoder.decode": "370c56cc58bb",
        "mmdet3d.models.layers.box3d_nms:nms_bev": "bfb9ec79ca17",
        "mmdet3d.models.layers.box3d_nms:circle_nms": "8e55ea60007a",
    },
    "multiclass NMS": {
        "mmdet3d.models.layers.box3d_nms:box3d_multiclass_nms": "5fdf3e067cab",
        "mmdet3d.models.layers.box3d_nms:nms_normal_bev": "4362a437f572",
        "mmdet3d.models.layers.box3d_nms:nms_bev": "bfb9ec79ca17",
    },
    "mmdet3d.evaluation.functional.kitti_utils.rotate_iou": {
        "mmdet3d.evaluation.functional.kitti_utils.rotate_iou": "97f645389929",
    },
}


def get_digests(step: str) -> dict[str, str]:
    return DIGESTS[step]
