"""The names under which adapters store what the rules read."""

from typing import Literal

# Numbers on every step.
LOSS = "loss"
LEARNING_RATE = "learning_rate"
GRADIENT_NORM = "gradient_norm"
LOSS_SCALE = "loss_scale"
UPDATE_SKIPPED = "update_skipped"
BATCH_SIZE = "batch_size"  # only where the loss is a sum over the batch
SHORT_BATCH = "short_batch"  # only where the batch is half of the last one, or less

# Numbers on the schedule of `health`. A name that ends in "/" is a prefix.
DEAD = "probe/dead/"
SATURATED = "probe/saturated/"
ATTENTION_LOGIT = "probe/attention/logit/"
ATTENTION_ENTROPY = "probe/attention/entropy/"
EXPERT_SHARE = "probe/experts/share/"  # then the mixture, a slash and the expert's number
EXPERT_CHOICES = "probe/experts/choices/"
EXTRA_LOOK = "probe/extra_look"
LAST_LOOK = "probe/last_look"
FINGERPRINT = "probe/batch/fingerprint"
LABELS = "probe/batch/labels"  # a checksum, as the fingerprint is
LABEL_SIZE = "probe/batch/label_size"
BATCH_ROWS = "probe/batch/rows"
BATCHES = "probe/batch/batches"
STALE_GRADIENTS = "probe/stale_gradients"
DISCARDED = "probe/discarded_passes"
CLIPPING_USED = "probe/clipping_used"
DRIFT = "probe/drift/"
RIVALS = "probe/rivals"
CLASS_COUNT = "probe/classes"
CONSTANT_OUTPUT = "probe/constant_output"
FIRST_IMAGES = "probe/first_images/"  # then min or max
TREE_DEPTH = "probe/trees/depth"
TREE_DEPTH_LIMIT = "probe/trees/depth_limit"
TREE_LEAVES = "probe/trees/leaves"
TREE_ROWS = "probe/trees/rows"

# Kinds of note.
CLASSES = "classes"
PARAMETERS = "parameters"
DISCARDS = "discards"
CLIPPING = "clipping"
OPTIMIZER = "optimizer"
FROZEN_NORMS = "frozen_norms"
OVERWRITTEN = "overwritten"
LAYER_MODES = "layer_modes"
SQUASHED_LOGITS = "squashed_logits"
BROADCAST = "broadcast"
CLASS_AXIS = "class_axis"
TOKENS = "tokens"
OUTPUT = "output"
REPLICAS = "replicas"
IMPORTANCE = "importance"
NON_FINITE = "non_finite"
MOVING_LOSS = "moving_loss"
SPIKE = "spike"
VALIDATION = "validation"
VALIDATION_SETS = "validation_sets"
REPEATS = "repeats"
AUDIT = "audit"
FACTS = frozenset(
    {CLASSES, PARAMETERS, LAYER_MODES, SQUASHED_LOGITS, REPLICAS, IMPORTANCE, NON_FINITE}
    | {BROADCAST, CLASS_AXIS, TOKENS, OUTPUT, VALIDATION, VALIDATION_SETS, REPEATS, AUDIT}
    | {DISCARDS, CLIPPING, OPTIMIZER, FROZEN_NORMS, OVERWRITTEN, SPIKE, MOVING_LOSS}
)
FINDING = "finding"
MEMORY = "memory"

#: The activation functions that have a flat region.
ACTIVATIONS = ("relu", "relu6", "tanh", "sigmoid")

#: Why a loss is not the same function of the weights from one step to the next.
Motion = Literal["targets", "choices", "length"]

#: Where a non-finite value first arose.
Origin = Literal[
    "forward", "backward", "batch", "loss", "weights", "update", "other_rank", "unknown"
]
