"""Nested Python values and tensors as one .npz file of plain bytes and JSON. Nothing is pickled."""

import dataclasses
import io
import json
import math
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from smhook.exceptions import DamagedData, UnsupportedTensor

_LAYOUT = "layout"
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Record(dict[str, Any]):
    """Stands for a dataclass or a mapping class of the user's, which reading must not import."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def pack(value: Any) -> bytes:
    """Raises UnsupportedTensor for an object that has no plain form."""
    arrays: dict[str, Any] = {}

    def describe(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.generic):
            return describe(item.item())
        if isinstance(item, torch.dtype):
            return {"dtype": str(item)}
        if isinstance(item, Tensor):
            dense = item.detach().to_dense().cpu().resolve_conj()
            flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
            arrays[name := str(len(arrays))] = flat.view(torch.uint8).numpy()
            flags = [item.requires_grad, item.is_cpu, item.is_sparse]
            return {"tensor": [name, str(item.dtype), list(item.shape), *flags]}
        if isinstance(item, list):
            return [describe(each) for each in item]
        if isinstance(item, tuple):
            return {"packed" if isinstance(item, PackedSequence) else "tuple": describe(list(item))}
        if isinstance(item, Mapping):
            pairs = [[describe(key), describe(each)] for key, each in item.items()]
            return {"dict" if type(item) is dict else "record": pairs}
        if dataclasses.is_dataclass(item):
            names = (each.name for each in dataclasses.fields(item))
            return describe(Record({name: getattr(item, name) for name in names}))
        raise UnsupportedTensor(f"a {type(item).__name__} cannot be stored without pickling it")

    layout = json.dumps(describe(value)).encode()
    arrays[_LAYOUT] = np.frombuffer(layout, np.uint8)
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def unpack(data: bytes, device: torch.device) -> Any:
    """Tensors that were on an accelerator go to `device`."""

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return [build(each) for each in item]
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind == "dtype":
            return _DTYPES[content]
        if kind == "tensor":
            name, dtype, shape, requires_grad, is_cpu, is_sparse = content
            tensor = torch.empty(shape if not math.prod(shape) else 0, dtype=_DTYPES[dtype])
            if math.prod(shape):
                tensor = torch.from_numpy(arrays[name]).view(_DTYPES[dtype]).reshape(shape)
            tensor = tensor if is_cpu else tensor.to(device)
            return (tensor.to_sparse() if is_sparse else tensor).requires_grad_(requires_grad)
        if kind == "packed":
            return PackedSequence(*build(content))
        return {"tuple": tuple, "dict": dict, "record": Record}[kind](build(content))

    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return build(json.loads(arrays[_LAYOUT].tobytes()))
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise DamagedData(f"The incident's file is damaged: {error}") from None
