"""A smdebug user's analysis script: it writes all that a run holds into one .npz file."""

import sys

import numpy as np
from smdebug import modes
from smdebug.exceptions import RuleEvaluationConditionMet
from smdebug.rules import Rule, invoke_rule
from smdebug.trials import create_trial


class LowLoss(Rule):
    def __init__(self, base_trial, threshold):
        super().__init__(base_trial, action_str="")
        self.threshold = threshold
        self.seen = []

    def invoke_at_step(self, step):
        self.seen.append(step)
        return self.base_trial.tensor("CrossEntropyLoss_output_0").value(step) < self.threshold


trial = create_trial(sys.argv[1])
found = {"names": trial.tensor_names(), "workers": trial.workers()}
for name in ("weights", "biases", "gradients", "losses", "activations", "reduced"):
    found[f"names in {name}"] = trial.tensor_names(collection=name)
for mode in (modes.GLOBAL, *trial.modes()):
    found[f"steps {mode.name}"] = trial.steps(mode)
for name in trial.tensor_names():
    tensor = trial.tensor(name)
    is_reduced = name in found["names in reduced"]
    for mode in trial.modes():
        found[f"steps {mode.name} {name}"] = tensor.steps(mode)
        for step in tensor.steps(mode):
            at = f"{name} {mode.name} {step}"
            if is_reduced:
                for (reduction, is_abs), value in tensor.reduction_values(step, mode).items():
                    found[f"reduction {at} {reduction} {is_abs}"] = value
            else:
                found[f"value {at}"] = tensor.value(step, mode)

rule = LowLoss(trial, threshold=1.0)
try:
    invoke_rule(rule, end_step=trial.steps()[-1], raise_eval_cond=True)
except RuleEvaluationConditionMet:
    found["rule fired"] = True
found["rule saw"] = rule.seen
np.savez(sys.argv[2], **found)
