"""Exchanges small messages between the workers of a `MultiWorkerMirroredStrategy`.

The messages go through its coordination service, which, unlike a collective, can time out.
"""

import itertools
import json
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

_TRAINING_JOBS = ("chief", "worker")
# How long to wait for another worker, which may still be tracing and planning.
_PATIENCE_MINUTES = 30
_rounds = itertools.count()


def exchange(value: Any) -> list[Any]:
    """Send a JSON-serializable value to all workers, and return the values of all of them.

    Every worker must call this at the same points of its program.
    """
    runtime = context.context()
    server = runtime._collective_ops_server_def
    if server is None or runtime.coordination_service is None:
        return [value]
    prefix = f"memsaver/{next(_rounds)}"
    runtime.set_config_key_value(
        f"{prefix}/{server.job_name}/{server.task_index}", json.dumps(value)
    )
    jobs = (job for job in server.cluster.job if job.name in _TRAINING_JOBS)
    keys = sorted(f"{prefix}/{job.name}/{task}" for job in jobs for task in job.tasks)
    try:
        return [
            json.loads(runtime.get_config_key_value(key, _PATIENCE_MINUTES * 60_000))
            for key in keys
        ]
    except tf.errors.DeadlineExceededError as error:
        raise RuntimeError(
            f"memsaver waited {_PATIENCE_MINUTES} minutes to agree on a plan with the other "
            "workers. Give each the same options, and call the step equally often on each."
        ) from error
