"""What pip builds and installs beside the library."""

import runpy

import pytest
from helpers import ROOT

CUDA_12 = "sm_50 sm_52 sm_60 sm_61 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120"
CUDA_13 = "sm_75\nsm_80\nsm_86\nsm_89\nsm_90\nsm_100\nsm_110\nsm_103\nsm_120\nsm_121\n"


@pytest.mark.parametrize(
    ("pytorch", "toolkit", "chosen"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120", CUDA_13, [75, 80, 90, 100, 120]),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", CUDA_12, [50, 60, 70, 80, 90]),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", CUDA_13, [75, 80, 90]),
        ("sm_90a sm_100f sm_121", CUDA_12, [90, 100, 120]),
        ("sm_86 sm_130", CUDA_13, [86]),
        ("sm_61", CUDA_13, []),
    ],
)
def test_the_build_covers_pytorchs_cards(pytorch, toolkit, chosen):
    choose = runpy.run_path(str(ROOT / "runtime/torch/architectures.py"))["choose"]
    assert choose(pytorch, toolkit) == chosen
