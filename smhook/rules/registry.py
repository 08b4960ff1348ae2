"""From what a user says in `rules=` to the rules to run."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, TypeVar

from smhook._messages import log, nearest
from smhook.config import values
from smhook.exceptions import ConfigError
from smhook.reader.trial import Trial
from smhook.rules import profiled
from smhook.rules.builtin import RULES
from smhook.rules.failure import JobFailed
from smhook.rules.parameters import read_parameters
from smhook.rules.rule import Rule

R = TypeVar("R", bound=Rule)

ENTRY_POINTS = "smhook.rules"
_BUILT_IN = {rule.name: rule for rule in RULES}
_OUTSIDE_THE_JOB = {rule.name: rule for rule in (JobFailed, *profiled.RULES)}


@dataclass(frozen=True)
class Choice:
    """A class is made anew for each attempt. An instance is only started anew."""

    rule: type[Rule] | Rule
    parameters: Mapping[str, Any] = field(default_factory=dict)
    takes_trial: bool = False

    @property
    def name(self) -> str:
        return self.rule.name

    def make(self, trial: Trial | None) -> Rule:
        if isinstance(self.rule, Rule):
            return self.rule
        if self.takes_trial:
            return self.rule(base_trial=trial, **self.parameters)
        return self.rule(**self.parameters)


def choose(rules: Any = None, *, outside_the_job: bool = False) -> list[Choice]:
    """The rules that `rules` asks for; docs/rules.md lists its forms. Raises ConfigError.

    The default set has `job_failed` and the profiler's rules only `outside_the_job`.
    """
    chosen: dict[str, Choice] = {}
    for item in _items(rules):
        if item == "default":
            defaults = [*_BUILT_IN.values(), *_installed().values()]
            defaults += _OUTSIDE_THE_JOB.values() if outside_the_job else ()
            chosen = {x.name: _configure(x, True) for x in defaults if x.by_default} | chosen
        elif item != "none":
            for key, setting in item.items() if isinstance(item, Mapping) else [(item, True)]:
                rule = chosen[key].rule if isinstance(key, str) and key in chosen else _find(key)
                if values.is_flag(setting) and not values.as_flag(rule.name, setting):
                    chosen.pop(rule.name, None)
                else:
                    chosen[rule.name] = _configure(rule, setting)
    return list(chosen.values())


def chosen(rules: Any, kind: type[R]) -> R | None:
    """One of smhook's own rules with the parameters that `rules` gives it, unless it is off."""
    made = (x.make(None) for x in choose(rules, outside_the_job=True) if x.name == kind.name)
    return next((rule for rule in made if isinstance(rule, kind)), None)


def named_in(rules: Any) -> set[str]:
    """The names of the rules that `rules` chooses, changes or removes, and "default" if it is."""
    keys = [x for item in _items(rules) for x in (item if isinstance(item, Mapping) else [item])]
    return {key if isinstance(key, str) and ":" not in key else _find(key).name for key in keys}


def _items(rules: Any) -> list[Any]:
    if rules is None or isinstance(rules, bool):
        return [] if rules is False else ["default"]
    if isinstance(rules, Mapping):  # a table alone adjusts the default set; a list is the whole set
        return ["default", rules]
    if isinstance(rules, str):
        return values.as_list("rules", rules)
    return list(rules) if isinstance(rules, Iterable) else [rules]


def _configure(rule: type[Rule] | Rule, setting: Any) -> Choice:
    given = {} if values.is_flag(setting) else values.as_table(f"rules.{rule.name}", setting)
    if isinstance(rule, Rule):
        if given:
            raise ConfigError(f"rules: give the parameters of {rule.name} to its constructor.")
        if type(rule) in RULES:
            fields = {x.name: getattr(rule, x.name) for x in dataclasses.fields(rule)}  # type: ignore[arg-type]
            return _configure(type(rule), fields)
        return Choice(rule)
    # Every hook comes this way, and signatures are slow.
    if not given and (rule in RULES or rule in _OUTSIDE_THE_JOB.values()):
        return Choice(rule)
    arguments = inspect.signature(rule).parameters
    for name, argument in arguments.items():
        is_named = argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        if is_named and argument.default is argument.empty and name not in (*given, "base_trial"):
            raise ConfigError(f"The rule {rule.name} needs the parameter {name!r}.")
    choice = Choice(rule, read_parameters(rule.name, rule, given), "base_trial" in arguments)
    if rule in RULES:
        choice.make(None)  # it may refuse its parameters together
    return choice


def _find(key: Any) -> type[Rule] | Rule:
    if isinstance(key, Rule) or _is_rule_class(key):
        return key  # type: ignore[no-any-return]
    if not isinstance(key, str):
        raise ConfigError(f"rules: {key!r} is neither a rule's name nor a smhook.rules.Rule.")
    if key in _BUILT_IN:
        return _BUILT_IN[key]
    if ":" in key:
        return _load(metadata.EntryPoint(key, key, ENTRY_POINTS))
    others = {**_OUTSIDE_THE_JOB, **_installed()}
    if key not in others:
        raise ConfigError(f"There is no rule {key!r}. {nearest(key, [*_BUILT_IN, *others])}")
    return others[key]


def _is_rule_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Rule)


def _load(entry: metadata.EntryPoint) -> type[Rule]:
    try:
        rule: type[Rule] = entry.load()
    except Exception as error:
        raise ConfigError(f"The rule {entry.value} cannot be loaded: {error!r}.") from error
    if not _is_rule_class(rule):
        raise ConfigError(f"{entry.value} is not a subclass of smhook.rules.Rule.")
    return rule


@functools.cache
def _installed() -> dict[str, type[Rule]]:
    rules = []
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            rules.append(_load(entry))
        except ConfigError as error:  # another package's fault must not stop a job
            log.warning("smhook: %s", error)
    return {rule.name: rule for rule in rules}
