"""Check this machine's devices, kernels and saving, and print a report to paste into a bug."""

import argparse
import dataclasses
import json

from vit_jax.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "try saving here, in a new folder that is then deleted (default: a temporary one)"
    parser.add_argument("--workdir", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_hosts(parser)


def run(args: argparse.Namespace) -> int:
    from vit_jax.api import doctor

    machine, findings = doctor.describe_machine(), list[doctor.Finding]()
    # Every host prints, since each checks its own devices.
    say = (lambda _: None) if args.json else (lambda line: print(line, flush=True))
    for name, text in machine.items():
        say(f"{name:<14}{text}")
    say("")
    for each in doctor.examine(args.workdir):
        findings.append(each)
        say(f"{each.check:<14}{'ok' if each.ok else 'FAILED':<8}{each.detail} ({each.seconds} s)")
    if args.json:
        print(json.dumps(dict(machine=machine, checks=[*map(dataclasses.asdict, findings)])))
    return 0 if all(each.ok for each in findings) else 1
