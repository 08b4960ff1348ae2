"""This process's place in a tf.distribute job, and stopping all of its workers together."""

import itertools
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from smhook.adapter import Recorder, Worker

_STEPS_A_ROUND = 5
_WAIT_MS = 5000
#: Workers run one script, so they number their agreements alike.
_agreements = itertools.count()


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
    return None if replica is None else int(tf.get_static_value(replica._replica_id))


def local_replicas() -> int:
    return len(tf.distribute.get_strategy().extended.worker_devices) if _is_distributed() else 1


def has_other_workers() -> bool:
    return (
        _is_distributed() and tf.distribute.get_strategy().num_replicas_in_sync > local_replicas()
    )


def _is_distributed() -> bool:
    return bool(tf.distribute.has_strategy())


class Stopper:
    """Decides when a rule's request to stop is acted on.

    A worker that left alone would leave the others waiting in a collective. So every few steps
    each posts whether it wants to stop to TensorFlow's coordination service, and reads what all
    posted a round earlier. The steps between keep the workers in lockstep: those posts are there
    already, and all read the same. A missing one means a worker with no hook, and nobody stops.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = 0
        self._request: str | None = None
        self._can_agree = True
        self._agreement: int | None = None

    def after_training_step(self) -> str | None:
        """The reason, if training must end now."""
        recorder = self._recorder
        if recorder.worker.world_size == 1:
            return recorder.stop_reason
        # The run must not say "stopped" before the others have agreed.
        self._request, recorder.stop_reason = self._request or recorder.stop_reason, None
        self._steps += 1
        if self._can_agree and self._steps % _STEPS_A_ROUND == 0:
            try:
                recorder.stop_reason = self._exchange(self._steps // _STEPS_A_ROUND)
            except (tf.errors.OpError, RuntimeError, ValueError):
                self._can_agree = False
        if self._request and not self._can_agree:
            recorder.notice(
                "failed:stopping",
                "A rule asked to stop, but training goes on, or the other workers would hang: "
                'each needs a hook with on_finding="stop", under MultiWorkerMirroredStrategy.',
            )
        if recorder.stop_reason:
            self._steps, self._request = 0, None
        return recorder.stop_reason

    def _exchange(self, turn: int) -> str | None:
        service, worker = context.context(), self._recorder.worker

        if turn == 1:
            self._agreement = next(_agreements)

        def key(turn: int, rank: int | None) -> str:
            return f"smhook/{self._agreement}/{turn}/{rank}"

        service.set_config_key_value(key(turn, worker.rank), f"+{self._request or ''}")
        if turn == 1:
            return None
        service.delete_config_key_value(key(turn - 3, worker.rank))
        ranks = range(worker.world_size)
        posts = [service.get_config_key_value(key(turn - 1, rank), _WAIT_MS) for rank in ranks]
        return next((post[1:] for post in posts if post[1:]), None)
