"""Whether the ranks hold the same weights, from checksums that they post without a collective."""

import json
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from smhook.adapter import Mode, OpenStep
from smhook.probes import Probes
from smhook_torch.group import GroupChannel
from smhook_torch.models.model import Model
from smhook_torch.steps.job import Job, Observer
from smhook_torch.tensors import devices
from smhook_torch.tensors.shards import PLAIN

_VALUES_PER_PARAMETER = 1024
_RANKS_PER_STEP = 8
_STEPS_KEPT = 3
#: Ranks that never meet can run far apart, so the first two steps are kept for good. The one shows
#: that ranks without DDP began as replicas, and the other that the first update parted them.
_EARLY = ("first", "second")


class Replicas(Observer):
    def __init__(self, job: Job, probes: Probes) -> None:
        self._job = job
        self._probes = probes
        self._channel: GroupChannel | None = None
        self._own: dict[int, dict[str, int]] = {}
        #: Ranks whose weights were once all equal to this one's, which makes them replicas.
        self._twins: set[int] = set()
        self._read: set[str] = set()
        self._turn = 0
        #: A step's samples on their way to the host, with each parameter's count of them.
        self._coming: tuple[int, dict[str, int], devices.Transfer] | None = None

    def begin(self, step: OpenStep) -> None:
        is_common = step.plan.health_due and not step.plan.is_extra_look
        if not (is_common and step.mode is Mode.TRAIN and GroupChannel.is_possible()):
            return
        if self._channel is None or not self._channel.is_open:
            self._channel = GroupChannel("replicas")
        samples = _samples(self._job.models)
        sizes = {name: len(each) for name, each in samples.items()}
        self._coming = step.mode_step, sizes, devices.Transfer(_joined(list(samples.values())))
        if self._coming[2].is_complete:
            self._post()

    def before_update(self, optimizer: Optimizer) -> None:
        self._post()  # the samples left the device ahead of the loss, which has arrived

    def _post(self) -> None:
        if self._coming is None or self._channel is None:
            return
        (mode_step, sizes, transfer), self._coming = self._coming, None
        parts = zip(sizes, transfer.wait().split_with_sizes(list(sizes.values())), strict=True)
        checksums = {name: zlib.crc32(part.numpy().data) for name, part in parts}
        recorder = self._job.recorder
        if recorder.worker.name != recorder.settings.chief_worker:
            key = (*_EARLY, "latest")[min(len(self._own), len(_EARLY))]
            self._channel.put(f"{key}/{self._channel.rank}", json.dumps([mode_step, checksums]))
        self._own[mode_step] = checksums
        for old in list(self._own)[len(_EARLY) : -_STEPS_KEPT]:
            del self._own[old]

    def step_ending(self, step: OpenStep) -> None:
        self._post()
        channel, recorder = self._channel, self._job.recorder
        if channel is None or step.mode is not Mode.TRAIN or not Probes.due(step):
            return
        if recorder.worker.name != recorder.settings.chief_worker:
            return
        others = [rank for rank in range(channel.world_size) if rank != channel.rank]
        replicated = _ranks_of_ddp(self._job.models)
        for _ in range(min(len(others), _RANKS_PER_STEP)):
            rank = others[self._turn % len(others)]
            self._turn += 1
            for key in (f"{x}/{rank}" for x in (*_EARLY, "latest")):
                if key in self._read or (posted := channel.get(key)) is None:
                    continue
                is_done = self._compare(step, rank, rank in replicated, *json.loads(posted))
                if is_done and key.startswith(_EARLY):
                    self._read.add(key)

    def _compare(
        self, step: OpenStep, rank: int, is_replica: bool, mode_step: int, theirs: dict[str, int]
    ) -> bool:
        """False if this rank has no checksums of that step."""
        if not (ours := self._own.get(mode_step)):
            return False
        if ours == theirs or is_replica:
            self._twins.add(rank)
        if rank in self._twins:
            differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
            self._probes.replicas(step, mode_step, f"worker_{rank}", differing)
        return True


def _wrappers(models: Sequence[Model]) -> list[DistributedDataParallel]:
    return [x for model in models for x in model.wrappers if isinstance(x, DistributedDataParallel)]


def _ranks_of_ddp(models: Sequence[Model]) -> set[int]:
    groups = (dist.get_process_group_ranks(each.process_group) for each in _wrappers(models))
    return {rank for group in groups for rank in group}


def _samples(models: Sequence[Model]) -> dict[str, Tensor]:
    ignored = {
        id(parameter)
        for wrapper in _wrappers(models)
        for path, parameter in wrapper.module.named_parameters()
        if path in wrapper.parameters_to_ignore
    }
    return {
        each.name: _sample(each.tensor)
        for model in models
        if not model.is_flattened
        for each in model.parameters
        if type(each.tensor) in PLAIN and id(each.tensor) not in ignored
        if each.tensor.requires_grad and each.tensor.layout is torch.strided
    }


def _sample(parameter: Tensor) -> Tensor:
    flat = parameter.detach().reshape(-1)
    return flat[:: len(flat) // _VALUES_PER_PARAMETER | 1].real


def _joined(samples: list[Tensor]) -> Tensor:
    """A NaN's bits can differ between replicas, and is another rule's matter."""
    parts = [each.to(samples[0].device, torch.float32) for each in samples]
    return torch.cat(parts).nan_to_num_() if parts else torch.empty(0, device="cpu")
