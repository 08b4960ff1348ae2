"""The rank, which only a distributed kvstore knows: the scheduler hands it out."""

import os
from collections.abc import Iterable

import mxnet as mx

from smhook.adapter import Worker, live_instances
from smhook_mx import _private


def find_worker(trainers: Iterable[mx.gluon.Trainer]) -> Worker | None:
    stores = [_store_of(trainer) for trainer in trainers]
    if os.environ.get("DMLC_ROLE") == "worker" and not any(stores):
        # Made before its Trainer, as it is when the script needs the rank to split the data.
        stores = live_instances(mx.kv.KVStoreBase)
    for store in stores:
        if store is not None and store.num_workers > 1:
            return Worker(store.rank, store.num_workers, "kvstore")
    return None


def updates_on_servers(trainer: mx.gluon.Trainer) -> bool:
    return bool(_private.is_distributed(trainer) and _private.updates_on_kvstore(trainer))


def _store_of(trainer: mx.gluon.Trainer) -> mx.kv.KVStoreBase | None:
    options = _private.kvstore_options(trainer)
    if _private.has_kvstore(trainer):
        return _private.kvstore(trainer)
    if isinstance(options["kvstore"], str) and "dist" in options["kvstore"]:
        # The Trainer would do just this at its first update, on every worker.
        options["kvstore"] = mx.kv.create(options["kvstore"])
    return options["kvstore"] if isinstance(options["kvstore"], mx.kv.KVStoreBase) else None
