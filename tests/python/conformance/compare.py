"""Runs PyTorch's distributed tests on Gloo and on meshard, and compares the results.

It fails unless the tests that pass only on Gloo are exactly those that the manual lists. Many tests
run only for a backend that is named "gloo", so meshard stands in under that name.

    compare.py [RANKS]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).parent
MANUAL = HERE.parents[2] / "docs" / "torch-backend.md"


def passing_tests(ranks, replaces_gloo, tests=None):
    suite = HERE / "distributed_suite.py"
    variables = {"BACKEND": "gloo", "WORLD_SIZE": ranks, "MESHARD_REPLACE_GLOO": replaces_gloo}
    chosen = [suite] if tests is None else [f"{suite}::TestSuite::{name}" for name in sorted(tests)]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", f"--junitxml={report}"]
        subprocess.run([*command, *chosen], env=os.environ | variables, check=False)
        cases = ElementTree.parse(report).iter("testcase")
        return {case.get("name") for case in cases if len(case) == 0}


def main(ranks="2"):
    on_gloo = passing_tests(ranks, "off")
    if not on_gloo:
        sys.exit("error: no test passes on Gloo")
    failing = on_gloo - passing_tests(ranks, "on", on_gloo)
    listed = set(re.findall(r"`(test_\w+)`", MANUAL.read_text())) & on_gloo
    print(f"{len(on_gloo)} tests pass on Gloo, and {len(on_gloo - failing)} of those on meshard.")
    if failing != listed:
        sys.exit(
            f"error: these fail, but the manual does not list them: {sorted(failing - listed)}; "
            f"these pass, but it does: {sorted(listed - failing)}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
