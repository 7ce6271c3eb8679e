"""Writes report.html in the first DIR, and prints the diagnosis. The runs may still be training.

examples:
  gfcr report runs/quickstart
  gfcr report runs/grpo runs/april runs/greso
"""

import argparse

import gfcr_jax as gfcr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", metavar="DIR", help="a run's workdir; several are overlaid")
    parser.add_argument("--out", metavar="FILE", help="write the page here instead")


def run(args: argparse.Namespace) -> None:
    report, out = gfcr.report(*args.workdirs), args.out or f"{args.workdirs[0].rstrip('/')}/report.html"
    print(report)
    report.save(out)
    print(f"The report is in {out}.")
