"""Adds a node to the cluster at RAY_ADDRESS, as `ray.cluster_utils` does, and keeps it until this process is killed.

`ray start` adds none while Ray is held to loopback. The argument is a JSON object of `RayParams`.
"""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address=os.environ["RAY_ADDRESS"],
    object_store_memory=80 * 2**20,
    num_gpus=0,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=0,
    include_log_monitor=False,
    **json.loads(sys.argv[1]),
)
node = Node(parameters, head=False)
signal.pause()
