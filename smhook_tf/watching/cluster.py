"""This process's place in a tf.distribute job."""

from typing import Any

from smhook.adapter import Worker
from smhook_tf import _private
from smhook_tf.framework import tf


def worker_of(strategy: Any) -> Worker | None:
    """Rank and world size, if the strategy spans a cluster. The chief comes first."""
    resolver = strategy.cluster_resolver
    if resolver is None or resolver.task_type is None:
        return None
    cluster = resolver.cluster_spec().as_dict()
    chiefs = len(cluster.get("chief", ()))
    size = chiefs + len(cluster.get("worker", ()))
    if isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy):
        size = 1  # only the coordinator runs the script
    rank = {"chief": 0, "worker": chiefs + (resolver.task_id or 0)}.get(resolver.task_type)
    return Worker(rank, size, "tf.distribute") if size else None


def replica_index() -> int | None:
    """The replica that is calling, if a strategy is running the caller."""
    replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    return None if replica is None else int(tf.get_static_value(_private.replica_id(replica)))


def local_replicas() -> int:
    is_distributed = tf.distribute.has_strategy()
    return len(tf.distribute.get_strategy().extended.worker_devices) if is_distributed else 1


def has_other_workers() -> bool:
    is_distributed: bool = tf.distribute.has_strategy()
    return is_distributed and tf.distribute.get_strategy().num_replicas_in_sync > local_replicas()
