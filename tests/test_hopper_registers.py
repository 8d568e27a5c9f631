"""The benchmark's Hopper kernels keep their inner loops in registers, and their products asynchronous."""

import pytest
import torch
import triton

from benchmarks.cases import make_cases, make_further_cases
from flexattn import create_block_mask, flex_attention, flex_attention_paged, masks
from tests import offline, sass

pytestmark = pytest.mark.offline

#: causal-2k has causal-8k's kernels.
CASES = {name: case for name, case in make_cases("cpu").items() if name != "causal-2k"}
CASES |= {name: case for name, case in make_further_cases("cpu").items() if case.shape[3] > 128}

#: Loads and stores of local memory in a kernel's loops over masked tiles, by Triton's version, where there are any.
#: The loops over plain tiles, which take nearly all the time, have none.
KNOWN_SPILLS = {
    "3.6": {("d192-v128", "backward"): 2},
    "3.9": {
        ("d256", "forward"): 2,
        ("alibi-8k", "forward"): 2,
        ("softcap-8k", "backward"): 2,
        ("d192-v128", "backward"): 6,
    },
}

#: The same in the loops that only heads with extreme scores take
EXTREME_SPILLS = 8


@pytest.mark.parametrize("case_name", CASES)
def test_inner_loops_gain_no_spills(case_name):
    case, length = CASES[case_name], 8192
    mask = case.mask_mod and create_block_mask(case.mask_mod, None, None, length, length, "cpu")
    with offline.compiling("sm90", "HOPPER") as kernels:
        attention = lambda *qkv: flex_attention(*qkv, case.score_mod, mask)
        offline.forward_and_backward(attention, torch.bfloat16, case.shape[3], case.value_dim, length, heads=(16, 16))
    kernels = [kernel for kernel in kernels if "hopper" in kernel.name]
    assert len(kernels) == (3 if case.shape[3] > 192 else 2)
    known = KNOWN_SPILLS.get(".".join(triton.__version__.split(".")[:2]), {})
    for kernel in kernels:
        spills = sass.spills_in_inner_loops(sass.disassemble(kernel))
        assert len(spills) >= 2, "there is a loop for each consumer group, or for masked and unmasked tiles"
        # Of each group's three loops, the second is for extreme scores, which a soft-cap rules out.
        if not kernel.name.endswith("forward") and "softcap" not in case_name:
            assert len(spills) % 3 == 0 and sum(spills[1::3]) <= EXTREME_SPILLS, kernel.name
            del spills[1::3]
        assert len(spills) % 2 == 0 and not any(spills[1::2]), kernel.name
        assert sum(spills) <= known.get((case_name, kernel.name.rpartition("_")[2]), 0), kernel.name
        assert not offline.serialises_wgmma(kernel), kernel.name


@pytest.mark.parametrize(
    ("page_size", "dtype", "invariant"),
    [(16, torch.bfloat16, True), (1, torch.bfloat16, False), (24, torch.float8_e4m3fn, False)],
    ids=["pieces", "rows", "converted"],
)
def test_a_paged_forward_keeps_its_plain_loops_in_registers(page_size, dtype, invariant):
    query, cache = torch.zeros(1, 4, 512, 128).bfloat16(), torch.zeros(9, page_size, 2, 128).to(dtype)
    table, keywords = torch.zeros(1, 64, dtype=torch.int32), {"enable_gqa": True, "batch_invariant": invariant}
    with offline.compiling("sm90", "HOPPER") as kernels:
        flex_attention_paged(query, cache, cache, table, table[:, 0], mask_mod=masks.causal, **keywords)
    spills = sass.spills_in_inner_loops(sass.disassemble(kernel := kernels[-1]))
    assert len(spills) == 4 and not any(spills[1::2]) and not offline.serialises_wgmma(kernel)
    assert kernel.metadata.shared <= offline.CARDS["sm90"][2]


@pytest.mark.parametrize("lists", [None, torch.zeros(1, 1, 1, 512, dtype=torch.int32)], ids=["all", "chosen"])
def test_the_forward_for_wide_heads_keeps_its_loops_in_registers(lists):
    query, cache = torch.zeros(1, 128, 1, 576).bfloat16(), torch.zeros(9, 64, 1, 576).bfloat16()
    table, keywords = torch.zeros(1, 64, dtype=torch.int32), {"enable_gqa": True, "key_indices": lists}
    with offline.compiling("sm90", "HOPPER") as kernels:
        flex_attention_paged(query, cache, cache[..., :512], table, table[:, 0], **keywords)
    (kernel,) = (kernel for kernel in kernels if kernel.name.endswith("wide_forward"))
    assert not any(sass.spills_in_inner_loops(sass.disassemble(kernel))) and not offline.serialises_wgmma(kernel)
    assert kernel.metadata.shared <= offline.CARDS["sm90"][2]


def test_only_spills_in_an_inner_loop_count():
    listing = """
        /*0000*/ STL [R1], R2 ;
.L_x_0:
        /*0010*/ LDL R2, [R1] ;
        /*0020*/ HGMMA.64x64x16.F32 R24, gdesc[UR4], RZ, !UPT ;
.L_x_1:
        /*0030*/ @!P0 BRA `(.L_x_3) ;
.L_x_2:
        /*0040*/ HGMMA.64x64x16.F32 R24, gdesc[UR4], R24 ;
        /*0050*/ @P2 LDL.64 R4, [R1+0x8] ;
        /*0060*/ @P1 BRA `(.L_x_1) ;
        /*0070*/ STL [R1], R2 ;
        /*0080*/ @P3 BRA `(.L_x_0) ;
        /*0090*/ EXIT ;
.L_x_3:
        /*00a0*/ @!P0 BRA `(.L_x_3) ;
        /*00b0*/ BRA `(.L_x_2) ;
"""
    assert sass.spills_in_inner_loops(listing) == [1]
