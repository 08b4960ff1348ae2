"""What is known of a tensor apart from its values."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Kind(str, Enum):
    """A tensor's role in training. Collections and rules go by this, not by names."""

    WEIGHT = "weight"
    BIAS = "bias"
    GRADIENT = "gradient"
    UPDATE = "update"  # a parameter after its step, less the parameter before it
    BUFFER = "buffer"
    OPTIMIZER = "optimizer"
    BATCH = "batch"  # an input of the whole model
    INPUT = "input"  # an input of a layer
    OUTPUT = "output"  # an output of a layer
    PREDICTION = "prediction"  # an output of the whole model
    LABEL = "label"
    LOSS = "loss"
    METRIC = "metric"
    SIGNAL = "signal"  # a number that `health` takes on every step
    PROBE = "probe"  # a small value that `health` derives for the rules, on its schedule
    TABLE = "table"  # data with no useful statistics: trees, importances, hyperparameters
    TIMING = "timing"  # the profiler's numbers
    SCALAR = "scalar"  # from save_scalar
    CUSTOM = "custom"  # from save_tensor

    __hash__ = str.__hash__

    def __str__(self) -> str:
        return self.value


#: One-element tensors of these kinds are stored as a number in their step's record.
NUMBER_KINDS = frozenset(
    {Kind.LOSS, Kind.METRIC, Kind.SIGNAL, Kind.PROBE, Kind.TABLE, Kind.TIMING, Kind.SCALAR}
)


#: The shape of a tensor that smdebug stored only reductions of.
UNKNOWN_SHAPE = (-1,)


class Spec(NamedTuple):
    """The dtype, by its NumPy or ml_dtypes name or "string", and shape of one stored value."""

    dtype: str
    shape: tuple[int, ...]


#: How a Python float reads back.
FLOAT = Spec("float64", ())


@dataclass(frozen=True, slots=True)
class Shard:
    """Where one worker's part lies in the whole tensor. Equal offsets are replicas.

    With `is_norm` the parts are numbers, one per offset, and the whole is their l2 norm.
    """

    offset: tuple[int, ...]
    whole_shape: tuple[int, ...]
    is_norm: bool = False


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    kind: Kind
    #: The layer's path within its model, such as "encoder.fc2", and its class name.
    layer: str | None = None
    layer_type: str | None = None
    #: The layer's place in execution order.
    order: int | None = None
    #: The name of the model, which tells apart the layers of several.
    model: str | None = None
    #: The tensor that this one was derived from: a gradient's parameter, a probe's output.
    source: str | None = None
    #: Of a booster's metric: "training" or "validation" if it is that loss. Else names decide.
    curve: str | None = None
    shard: Shard | None = None
    collections: tuple[str, ...] = ()
