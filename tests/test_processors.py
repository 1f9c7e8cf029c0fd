"""The kernel tests again, compiled for other x86 processors. tests/on_arm.sh covers NEON."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import LONG

from hashindex.scan.simd import INSTRUCTIONS

AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt"
TARGETS = {
    "portable": ("generic", "", "faiss"),
    "avx2": ("haswell", AVX2, "native"),
    "avx512": ("skylake-avx512", AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq", "native"),
}
CODE = """if 1:
    import sys, pytest, hashindex, numpy as np
    from hashindex.scan.simd import INSTRUCTIONS
    index = hashindex.Index.open("tests/data/v1-learned.hix")
    assert [INSTRUCTIONS, index.scanner] == sys.argv[1:], (INSTRUCTIONS, index.scanner)
    assert index.evaluate(index.get(index.ids[::9]) + 0.1).recall > 0.88
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/test_kernels.py"]))"""


@pytest.mark.parametrize("instructions", TARGETS)
def test_other_instruction_sets(instructions):
    if INSTRUCTIONS not in list(TARGETS)[list(TARGETS).index(instructions) :]:
        pytest.skip(f"this processor cannot run {instructions}")
    if instructions != "avx2" and not LONG:
        pytest.skip("each compiles the kernels again, so all but AVX2 need HASHINDEX_LONG=1")
    name, features, scanner = TARGETS[instructions]
    done = subprocess.run(
        [sys.executable, "-c", CODE, instructions, scanner],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
