"""Splits a bag in half: `python benchmarks/split_bag.py BAG FIRST SECOND`.

Only the second half keeps the ground truth.
"""

import sys
from pathlib import Path

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.writer import BagWriter

source, first_path, second_path = map(Path, sys.argv[1:])
with BagReader(source) as bag, BagWriter(first_path) as first, BagWriter(second_path) as second:
    image_topics = [topic for topic in bag.topic_types if "image" in topic]
    times_ns = [time_ns for *_, time_ns in bag.read_timestamped_messages(image_topics)]
    for topic, message, time_ns in bag.read_timestamped_messages(bag.topic_types):
        is_second_half = time_ns >= times_ns[len(times_ns) // 2]
        if is_second_half or topic == "/tf_static":
            second.publish(topic, message)
        if not (is_second_half or topic.startswith("/truth/")):
            first.publish(topic, message)
