"""The reader of machine code, on listings written for the purpose."""

import pytest

from bench import sass, trips
from fusedmlp.kernels import hazards

PRODUCT = "HGMMA.64x64x16.F32 R24, R88, gdesc[UR16], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
COPY = "LDGSTS.E.BYPASS.128 [R5], desc[UR20][R6.64], !P1"


def code(*lines):
    """Line n has the address 16n."""
    return hazards.parse("\n".join(f"/*{16 * n:04x}*/   {line} ;" for n, line in enumerate(lines)))


@pytest.mark.parametrize("notes", ["?WAIT4_END_GROUP", "&req={0,1} &wr=0x2 ?trans1"])
def test_scheduling_notes_are_no_operands(notes):
    lines = "DEPBAR.LE SB0, 0x1", "MOV R1, R2", "@P0 BRA 0x0", "EXIT"
    assert code(*[f"{line}      {notes}" for line in lines]) == code(*lines)


@pytest.mark.parametrize(
    "write",
    [
        "MOV R91, R2",
        "@P0 F2FP.F16.F32.PACK_AB R88, R3, R2",
        "LDG.E.128 R86, desc[UR4][R2.64]",
        "LDSM.16.M88.4 R85, [R2]",
        "IMAD.WIDE R87, R2, 0x2, R4",
        "SHFL.BFLY PT, R90, R2, 0x1, 0x1f",
    ],
)
def test_a_write_to_an_operand_is_a_fault_until_the_wait(write):
    (fault,) = hazards.overwritten_operands(code(PRODUCT, write, WAIT, "EXIT"))
    assert fault.startswith("0010 ")
    assert not hazards.overwritten_operands(code(PRODUCT, WAIT, write, "EXIT"))


@pytest.mark.parametrize(
    "harmless", ["MOV R92, R88", "STS [R2], R88", "ISETP.GE.AND P0, PT, R88, RZ, PT", "MOV R87, RZ"]
)
def test_reads_and_other_registers_are_no_fault(harmless):
    assert not hazards.overwritten_operands(code(PRODUCT, harmless, WAIT, "EXIT"))


def test_the_scan_follows_a_loop_into_its_next_turn():
    assert hazards.overwritten_operands(code("MOV R88, R2", PRODUCT, "@P0 BRA 0x0", WAIT, "EXIT"))


def test_the_scan_follows_a_branch_past_the_wait():
    assert hazards.overwritten_operands(code(PRODUCT, "@P0 BRA 0x30", WAIT, "MOV R88, R2", "EXIT"))


def test_a_wait_may_leave_the_latest_group_running():
    start = PRODUCT, PRODUCT.replace("R88", "R92"), "WARPGROUP.DEPBAR.LE gsb0, 0x1"
    assert not hazards.overwritten_operands(code(*start, "MOV R88, R2", WAIT, "EXIT"))
    assert hazards.overwritten_operands(code(*start, "MOV R92, R2", WAIT, "EXIT"))


def test_the_hot_loop_is_the_one_that_multiplies_most():
    longer = PRODUCT, *["MOV R1, R2"] * 3, "@P0 BRA 0x10"
    hotter = PRODUCT, PRODUCT, "@P0 BRA 0x60"
    loop = sass.hot_loop(code("MOV R1, R2", *longer, *hotter, "@P1 BRA 0x0", "EXIT"))
    assert [each.address for each in loop] == [0x60, 0x70, 0x80]
    assert sum(map(sass.tensor_clocks, loop)) == 64


def test_a_small_loop_inside_does_not_hide_the_hot_one():
    assert len(sass.hot_loop(code(*[PRODUCT] * 3, "@P0 BRA 0x20", "@P1 BRA 0x0", "EXIT"))) == 5


def test_among_equals_the_inner_loop_is_the_hot_one():
    longer = PRODUCT, "MOV R1, R2", "@P0 BRA 0x0"
    nested = "MOV R1, R2", PRODUCT, "@P0 BRA 0x40", "@P1 BRA 0x30"
    assert sass.hot_loop(code(*longer, *nested, "EXIT"))[0].address == 0x40


def test_straight_code_has_no_hot_loop():
    assert not sass.hot_loop(code(PRODUCT, WAIT, "EXIT", "BRA 0x30"))


@pytest.mark.parametrize(("left_running", "expected"), [(0, (0, 16)), (1, (16, 0))])
def test_a_copy_is_ahead_only_if_products_run_before_its_wait(left_running, expected):
    loop = code(f"DEPBAR.LE SB0, {left_running:#x}", PRODUCT, WAIT, COPY, "LDGDEPBAR", "BRA 0x0")
    assert sass.loads(loop) == expected


def test_a_load_is_ahead_only_if_products_run_before_its_use():
    load, use = "LDG.E.128 R0, desc[UR4][R8.64]", "STS [R1], R3"
    assert sass.loads(code(load, use, PRODUCT, "BRA 0x0")) == (0, 16)
    assert sass.loads(code(use, load, PRODUCT, "BRA 0x0")) == (16, 0)
    assert sass.loads(code(load.replace("128", "64"), use, PRODUCT, "BRA 0x0")) == (0, 0)


PTX = ".visible .entry k(\n.param .u32 k_param_0,\n.param .u64 .ptr .global k_param_1\n)"


@pytest.mark.parametrize(
    ("tiles", "programs", "turns"), [(7, 2, 4), (2**32 + 1, 2**31, 3), (1, 9, 1)]
)
def test_a_loop_counts_as_often_as_its_arguments_say(tiles, programs, turns):
    listing = code(
        "S2R R0, SR_CTAID.X",
        "MOV R1, RZ",
        "ULDC.64 UR4, c[0x0][0x218]",
        "FFMA R4, R4, R5, R6",
        "IADD3 R0, P0, R0, c[0x0][0xc], RZ",
        "IADD3.X R1, RZ, R1, RZ, P0, !PT",
        "ISETP.GE.U32.AND P1, PT, R0, UR4, PT",
        "ISETP.GE.AND.EX P1, PT, R1, UR5, PT, P1",
        "@!P1 BRA 0x30",
        "EXIT",
    )
    bank = trips.constants(PTX, 90, (programs, 1, 1), (5, tiles))
    assert trips.issued(listing, bank) == 4 + 6 * turns


@pytest.mark.parametrize("line", ["LDG.E R0, desc[UR4][R2.64]", "POPC R0, R1"])
def test_there_is_no_count_where_a_branch_cannot_be_followed(line):
    rest = "ISETP.NE.AND P0, PT, R0, RZ, PT", "@P0 BRA 0x0", "EXIT"
    assert trips.issued(code("MOV R0, RZ", *rest), {}) == 4
    assert trips.issued(code(line, *rest), {}) is None
