"""The rules that come with smhook."""

from smhook.rules.builtin.activations import DeadRelu, SaturatedActivation
from smhook.rules.builtin.attention import AttentionCollapse
from smhook.rules.builtin.audit import FutureLeak, SampleMixing
from smhook.rules.builtin.classes import ClassImbalance, Confusion, SortedClasses
from smhook.rules.builtin.experts import RouterCollapse
from smhook.rules.builtin.generalization import Overfit, Overtraining
from smhook.rules.builtin.gradients import VanishingGradient
from smhook.rules.builtin.growth import ActivationGrowth
from smhook.rules.builtin.initialization import PoorWeightInitialization
from smhook.rules.builtin.inputs import CheckInputImages, NlpSequenceRatio, RepeatedBatch
from smhook.rules.builtin.loop import DoubleSoftmax, MissingZeroGrad, ParameterNotUpdated, WrongMode
from smhook.rules.builtin.losses import LossNotDecreasing
from smhook.rules.builtin.non_finite import ExplodingTensor
from smhook.rules.builtin.optimizers import (
    DiscardedGradients,
    OptimizerStateLost,
    ScaledClipping,
    UnusedClipping,
)
from smhook.rules.builtin.outputs import ConstantOutput
from smhook.rules.builtin.outside import FrozenLayerDrifts, WeightsChangedOutside
from smhook.rules.builtin.precision import HalfPrecisionRange, UpdatesRoundedAway
from smhook.rules.builtin.runs import ReplicaDivergence, SimilarAcrossRuns
from smhook.rules.builtin.shapes import LossBroadcast, WrongAxis
from smhook.rules.builtin.spikes import LossSpike
from smhook.rules.builtin.stalls import StalledTrainingRule
from smhook.rules.builtin.tensors import AllZero, TensorVariance, UnchangedTensor
from smhook.rules.builtin.tokens import LabelAlignment, PaddingInLoss
from smhook.rules.builtin.trees import FeatureImportanceOverweight, TreeDepth
from smhook.rules.builtin.updates import ScheduleOverrun, WeightUpdateRatio
from smhook.rules.builtin.validation import DataShift, ValidationLeak
from smhook.rules.rule import Rule

#: Of two findings made together that explain each other, the one that is first here leads.
RULES: tuple[type[Rule], ...] = (
    *(ExplodingTensor, ReplicaDivergence, ParameterNotUpdated, MissingZeroGrad, DoubleSoftmax),
    *(WrongMode, RepeatedBatch, CheckInputImages, HalfPrecisionRange, SaturatedActivation),
    *(LossBroadcast, WrongAxis, LabelAlignment, PaddingInLoss),
    *(DiscardedGradients, ScaledClipping, UnusedClipping, OptimizerStateLost, UpdatesRoundedAway),
    *(ScheduleOverrun, FrozenLayerDrifts, WeightsChangedOutside, SortedClasses),
    *(PoorWeightInitialization, LossSpike, WeightUpdateRatio, DeadRelu, VanishingGradient),
    *(SampleMixing, FutureLeak, AttentionCollapse, ActivationGrowth, RouterCollapse),
    *(ConstantOutput, AllZero, UnchangedTensor, FeatureImportanceOverweight, TreeDepth),
    *(LossNotDecreasing, ValidationLeak, DataShift),
    *(Overfit, Overtraining, ClassImbalance, Confusion, StalledTrainingRule),
    *(TensorVariance, NlpSequenceRatio, SimilarAcrossRuns),
)
