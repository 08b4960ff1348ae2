"""Rank and world size of an Ascend job: its variables, rank table or job-information file."""

import os
import re
from typing import Any, NamedTuple

from smhook.cluster.values import is_number, json_file, number, ranked, reading, variable
from smhook.cluster.worker import Worker

_SOURCE = "Ascend"


class _Device(NamedTuple):
    rank: int
    device_id: str | None
    pod: str | None


def ascend_worker() -> Worker | None:
    if path := variable("SMHOOK_JOB_INFO"):
        return _from_job_information(path)
    rank_id, size, table = map(variable, ("RANK_ID", "RANK_SIZE", "RANK_TABLE_FILE"))
    pod = variable("POD_NAME") if variable("JOB_ID") else None
    if not (rank_id or pod):
        return None
    # With both numbers at hand, a table that is not mounted here does not matter.
    is_optional = is_number(rank_id) and size is not None
    devices = _devices(table) if table and (os.path.exists(table) or not is_optional) else []
    if size is None and not devices:
        return None
    own = [device for device in devices if device.pod == (pod or rank_id)]
    rank: tuple[str, object] = ("RANK_ID", rank_id)
    if own:
        rank = (f"This pod's rank in {table}", _rank_in_pod(own, rank_id))
    elif is_number(pod):
        rank = ("POD_NAME", pod)
    elif not is_number(rank_id) and not devices and (pod or table):
        # The table is not ready. It will order the pods by the numbers that end their names.
        name = pod or rank_id or ""
        rank = ("POD_NAME" if pod else "RANK_ID", _ending_number(name) or name)
    elif rank_id is None:
        rank = (f"POD_NAME, which {table} does not list,", pod)
    counted = ("RANK_SIZE", size) if size else (f"the count of devices in {table}", len(devices))
    return ranked(_SOURCE, rank, counted)


def _from_job_information(path: str) -> Worker:
    with reading(f"{path} (SMHOOK_JOB_INFO)"):
        job = json_file(path)
        rank = (f"device_info.Index in {path}", job["device_info"]["Index"])
        if "rank_size" not in job and job.get("rank_table_file"):
            table = job["rank_table_file"]
            return ranked(_SOURCE, rank, (f"The count of devices in {table}", len(_devices(table))))
        return ranked(_SOURCE, rank, (f"rank_size in {path}", job["rank_size"]))


def _rank_in_pod(devices: list[_Device], rank_id: str | None) -> int:
    """A pod with several devices may run a process for each."""
    matches = [device for device in devices if str(device.rank) == rank_id]
    matches += [device for device in devices if device.device_id == variable("DEVICE_ID")]
    return (matches or devices)[0].rank


def _devices(path: str) -> list[_Device]:
    """Every device of a rank table; none until the table is completed."""
    with reading(f"The rank table {path}"):
        table = json_file(path)
        if table["status"] != "completed":
            return []
        if "group_list" in table:
            return _devices_of_pods(path, table["group_list"])
        return [
            _Device(number(f"rank_id in {path}", device["rank_id"]), device.get("device_id"), None)
            for group in table.get("server_group_list") or [table]
            for server in group["server_list"]
            for device in server["device"]
        ]


def _devices_of_pods(path: str, groups: list[Any]) -> list[_Device]:
    pods = [instance for group in groups for instance in group["instance_list"]]
    pods.sort(key=lambda pod: int(_ending_number(pod.get("pod_name", "")) or 0))
    devices: list[_Device] = []
    for pod in pods:
        first = number(f"rank_id in {path}", pod.get("rank_id", len(devices)))
        devices += [
            _Device(first + place, str(device.get("device_id")), pod.get("pod_name"))
            for place, device in enumerate(pod.get("devices") or ())
        ]
    return devices


def _ending_number(name: str) -> str | None:
    match = re.search(r"[0-9]+$", name)
    return match[0] if match else None
