"""Writing small ROS bags."""

import shutil

import numpy as np
from mcap.writer import CompressionType, Writer
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from ruamel.yaml import YAML

CLOUD = "sensor_msgs/msg/PointCloud2"
LIVOX, LIVOX_POINT = "livox_ros_driver2/msg/CustomMsg", "livox_ros_driver2/msg/CustomPoint"
LIVOX_DEFINITIONS = {
    LIVOX_POINT: "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
    "uint8 reflectivity\nuint8 tag\nuint8 line\n",
    LIVOX: "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
    "uint8[3] rsvd\nCustomPoint[] points\n",
}


def make_point_cloud_message(types, points, ros1):
    """Unaligned big-endian fields in an odd order, and padded rows."""
    layout = {"names": ["Intensity", "z", "y", "x"], "formats": ["u1", ">f4", ">f8", ">f4"]}
    records = np.zeros(len(points), layout | {"offsets": [0, 1, 5, 13], "itemsize": 19})
    for name, column in zip(layout["names"], points.T[::-1], strict=True):
        records[name] = column
    fields = [
        types["sensor_msgs/msg/PointField"](name, records.dtype.fields[name][1], code, 1)
        for name, code in zip(layout["names"], (2, 7, 8, 7), strict=True)
    ]
    data = np.pad(records.view(np.uint8).reshape(-1, 19), [(0, 0), (0, 5)]).ravel()
    header = types["std_msgs/msg/Header"](
        *[0] * ros1, types["builtin_interfaces/msg/Time"](0, 0), ""
    )
    return types[CLOUD](header, len(points), 1, fields, True, 19, 24, data, True)


def make_livox_message(types, points, ros1, number):
    """Points are a microsecond apart. The frame's name takes the rest through each alignment."""
    header = types["std_msgs/msg/Header"](
        *[0] * ros1, types["builtin_interfaces/msg/Time"](0, 0), "l" * number
    )
    rows = [
        types[LIVOX_POINT](1000 * i, x, y, z, int(reflectivity), 16, i % 4)
        for i, (x, y, z, reflectivity) in enumerate(points.tolist())
    ]
    return types[LIVOX](header, 2**60, len(rows), 0, np.zeros(3, np.uint8), rows)


def write_bag(path, kind, topics, *, start=10, livox=(), compression=None):
    """`topics` maps names to lists of [N,4] clouds. Every three messages share a time."""
    ros1 = kind == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    for name, definition in LIVOX_DEFINITIONS.items() if livox else ():
        store.register(get_types_from_msg(definition, name))
    if ros1:
        writer = rosbag1.Writer(path)
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[kind.upper()])
    if compression:
        mode = rosbag2.CompressionMode[compression.upper()]
        writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    with writer:
        for topic, clouds in topics.items():
            name = LIVOX if topic in livox else CLOUD
            connection = writer.add_connection(topic, name, typestore=store)
            for number, points in enumerate(clouds):
                arguments = store.types, points, ros1
                message = (
                    make_livox_message(*arguments, number)
                    if topic in livox
                    else make_point_cloud_message(*arguments)
                )
                writer.write(connection, start + number // 3, serialize(message, name))
    return path


def edit_metadata(bag, **changes):
    yaml = YAML(typ="safe")
    document = yaml.load(bag / "metadata.yaml")
    document["rosbag2_bagfile_information"].update(changes)
    yaml.dump(document, bag / "metadata.yaml")


def write_split_bag(path, kind, parts):
    """One storage file for each (start time, clouds) of `parts`, all on one topic."""
    names = []
    for number, (start, clouds) in enumerate(parts):
        directory = path.with_name(f".part{number}") if number else path
        write_bag(directory, kind, {"/top": clouds}, start=start)
        [file] = set(directory.iterdir()) - {directory / "metadata.yaml"}
        names.append(file.rename(path / f"part_{number}{file.suffix}").name)
        if number:
            shutil.rmtree(directory)
    edit_metadata(path, relative_file_paths=names)
    return path


def write_mcap(path, clouds, compression="NONE", times=None, json=False, ros1=False, **options):
    """Write with the reference writer. `json` adds channels that are not ROS's."""
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    name, definition = CLOUD.replace("/msg", "") if ros1 else CLOUD, store.generate_msgdef(CLOUD)[0]
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType[compression], **options)
        writer.start("ros1" if ros1 else "ros2")
        schema = writer.register_schema(name, "ros1msg" if ros1 else "ros2msg", definition.encode())
        channel = writer.register_channel("/top", "ros1" if ros1 else "cdr", schema)
        for schema in (0, writer.register_schema("Log", "jsonschema", b"{}")) if json else ():
            writer.add_message(
                writer.register_channel(f"/log{schema}", "json", schema), 0, b"{}", 0
            )
        for time, points in zip(times or range(len(clouds)), clouds, strict=True):
            data = serialize(make_point_cloud_message(store.types, points, ros1), CLOUD)
            writer.add_message(channel, time, bytes(data), time)
        writer.finish()
    return path
