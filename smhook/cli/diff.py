"""`smhook diff`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from smhook.cli.output import JsonOption, print_json, print_table, say, with_progress
from smhook.difference import Comparison, Difference, diff
from smhook.exceptions import ConfigError
from smhook.reader.trial import create_trial

_MOST_LISTED = 10


def command(
    a: Annotated[str, typer.Argument(metavar="A", help="A run's folder or s3:// URL.")],
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="Another run. Leave out for two workers.")
    ] = None,
    worker_a: Annotated[str | None, typer.Option(help="The worker to take from A.")] = None,
    worker_b: Annotated[str | None, typer.Option(help="The worker to take from B.")] = None,
    rtol: Annotated[float, typer.Option(help="Relative tolerance of an element.")] = 0.0,
    atol: Annotated[float, typer.Option(help="Absolute tolerance of an element.")] = 0.0,
    mode: Annotated[str, typer.Option(help="train, eval, predict, or global for all.")] = "global",
    regex: Annotated[
        list[str] | None, typer.Option(help="Only names that match. May be repeated.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="Only this kind, such as weight. May be repeated.")
    ] = None,
    training: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="The training to take from both; twice, from A and from B."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find where two runs or two workers part, what differs most, and what was changed.

    Tensors are compared whole where both sides have them, and else by their statistics. The
    exit status is 1 if any differ.

    Example: smhook diff runs/a runs/b --rtol 1e-5
    """
    numbers: Sequence[int | None] = training or [None]
    if len(numbers) > 2:
        raise ConfigError("--training is given once for both sides, or once for each.")
    result = diff(
        create_trial(a, training=numbers[0]),
        None if b is None and len(numbers) < 2 else create_trial(b or a, training=numbers[-1]),
        worker_a=worker_a,
        worker_b=worker_b,
        rtol=rtol,
        atol=atol,
        mode=mode,
        regex=regex,
        kinds=kind,
        progress=lambda steps, count: with_progress(steps, "Comparing", count),
    )
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    raise typer.Exit(0 if result.same else 1)


def _print(result: Comparison) -> None:
    if result.first is None:
        counts = f"{result.tensors_compared} tensors over {result.steps_compared} steps"
        say(f"No difference in {counts}.", "green")
    elif result.start_apart:
        _print_verdict(result)
        _print_first(result.first, "")
    else:
        _print_first(result.first, "bold red")
        say(f"Earlier steps that agree: {result.steps_compared - 1}")
        if later := result.differences[1:]:
            say(f"Also different at that step, in execution order: {len(later)}")
            rows = ((x.tensor, x.message) for x in later[:_MOST_LISTED])
            print_table(("tensor", "difference"), rows)
    if large := [each for each in result.effects if each.size > 1]:
        say()
        say(
            f"Tensors with an effect above 1, which is the most that a seed has: {len(large)}",
            "bold",
        )
        listed = ((x.tensor, f"{x.size:.1f}", x.message) for x in large[:_MOST_LISTED])
        print_table(("tensor", "effect", "difference"), listed)
    if result.changes:
        say()
        say("The set-up differs", "bold")
        changed = ((*x[:2], *("-" if y is None else y for y in x.values)) for x in result.changes)
        print_table(("in", "name", "A", "B"), changed)
    for side, names, steps in (
        ("A", result.only_in_a, result.steps_only_in_a),
        ("B", result.only_in_b, result.steps_only_in_b),
    ):
        if names:
            more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
            say(f"Tensors only in {side}: {', '.join(names[:_MOST_LISTED])}{more}")
        if steps:
            say(f"Steps only in {side}: {steps}")


def _print_verdict(result: Comparison) -> None:
    """Runs that start apart differ in everything, so their first difference says little."""
    if not result.effects:
        say("The runs start apart, and share too few steps to weigh the effect.", "bold")
        return
    top = result.effects[0]
    if result.like_seeds:
        part = ", on the steps that both have" * bool(
            result.steps_only_in_a + result.steps_only_in_b
        )
        say(f"The runs differ only as two seeds do{part}.", "bold green")
    elif top.size > 1:
        say(f"The runs differ by more than two seeds do, most in {top.tensor}.", "bold red")
    else:
        say("The runs have other settings or layers, with no more effect than a seed.", "bold")
    say(f"  The largest effect is in {top.tensor}: {top.message}")


def _print_first(first: Difference, style: str) -> None:
    layer = f", layer {first.layer}" if first.layer else ""
    say(f"First difference: {first.mode} step {first.step}, {first.tensor}{layer}", style)
    say(f"  {first.message}")
