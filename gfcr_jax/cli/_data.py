"""Prints a data file's rows as training understands them, one JSON object a line.

Each has `prompt` (text or messages), `answer` (text or null) and the row's other columns.
An image shows as its path, or as its size if it has none.

examples:
  gfcr data train.csv
  gfcr data openai/gsm8k:main@test | head -3
"""

import argparse
import io
import json
import sys

# Some readers take these for line ends, and JSON does not require them to be escaped.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="JSONL, JSON, CSV, TSV or Parquet, gzipped or not, local or gs://; "
        "or a data set as OWNER/NAME[:SUBSET][@SPLIT]",
    )
    parser.add_argument("--prompt-column", metavar="NAME", help="the prompt's column, if not a usual name")
    parser.add_argument("--answer-column", metavar="NAME", help="the answer's column, if not a usual name")
    parser.add_argument("--encoding", metavar="NAME", help="such as cp1252, if the detected one is wrong")


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.data import read_rows, to_json_value, with_descriptions

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    columns = {"prompt_column": args.prompt_column, "answer_column": args.answer_column}
    for row in read_rows(args.file, encoding=args.encoding, **columns):
        line = json.dumps(with_descriptions(row), ensure_ascii=False, default=to_json_value)
        if "NaN" in line or "Infinity" in line:  # Python writes these, but they are not JSON
            line = json.dumps(json.loads(line, parse_constant=lambda _: None), ensure_ascii=False)
        print(line if line.isascii() else line.translate(_LINE_SEPARATORS))
