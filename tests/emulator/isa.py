"""The vocabulary that Python and the C++ core share. The core's header is generated from it."""

# ruff: noqa: SIM905

from enum import IntEnum, IntFlag

Op = IntEnum(
    "Op",
    "MOV PACK UNPACK SELP SET SETP CVT "
    "ADD SUB MUL MAD DIV REM ABS NEG MIN MAX "
    "AND OR XOR NOT SHL SHR SHF BFE BFI PRMT LOP3 POPC CLZ BREV "
    "FMA RCP SQRT RSQRT EX2 LG2 SIN COS TANH COPYSIGN "
    "LD ST ATOM COPY COPY_COMMIT COPY_WAIT FENCE PROXY_FENCE WGMMA_COMMIT WGMMA_WAIT BRA RET TRAP "
    # From here on, a whole warp must take part.
    "SHFL REDUX LDMATRIX STMATRIX MMA WGMMA WARP_SYNC BAR",
)
# Integers come first.
Type = IntEnum(
    "Type",
    "PRED B8 B16 B32 B64 U8 U16 U32 U64 S8 S16 S32 S64 F16 BF16 TF32 F32 F64 F16X2 BF16X2 F32X2",
)
Space = IntEnum("Space", "PARAM GLOBAL SHARED")
Rounding = IntEnum("Rounding", "RN RZ RM RP RNA")
# A comparison, a part of a product, a shuffle, or the operation of an atomic or a reduction.
Mode = IntEnum(
    "Mode",
    "NONE EQ NE LT LE GT GE EQU NEU LTU LEU GTU GEU NUM UNORDERED LO HI WIDE UP DOWN BFLY IDX "
    "ADD MIN MAX AND OR XOR EXCH CAS LEFT RIGHT",
)
Flag = IntFlag(
    "Flag", "FTZ SAT FINITE RELU KEEP_NAN APPROX INTEGRAL TRANS TRANS_A CLAMP NEGATED_GUARD"
)
Special = IntEnum(
    "Special",
    "SINK TID_X LANEID NTID_X CTAID_X CTAID_Y CTAID_Z NCTAID_X NCTAID_Y NCTAID_Z",
    start=0,
)
Kind = IntEnum(
    "Kind",
    # These end a launch at once.
    "MISALIGNED GLOBAL_BOUNDS SHARED_BOUNDS DIVERGENCE ENDLESS TRAP UNSUPPORTED "
    # These are hazards: the launch goes on, so that all of them are found.
    "COPY_IN_FLIGHT WGMMA_RESULT_IN_FLIGHT WGMMA_OPERAND_IN_FLIGHT UNFENCED_STORE UNFENCED_COPY "
    "SHARED_RACE GLOBAL_RACE",
)

INSTRUCTION_FIELDS = (
    "op type source mode rounding flags space guard first outputs operands n k offset offset2"
).split()
SETTINGS_FIELDS = (
    "grid_x grid_y grid_z threads registers shared_bytes most_instructions "
    "block_half block_tf32 extra_bits approximation_ulps"
).split()
COUNTER_FIELDS = (
    "warp_instructions barriers mma wgmma multiply_adds global_bytes_read global_bytes_written "
    "global_sectors_read global_sectors_written shared_bytes_read shared_bytes_written "
    "bank_conflicts uninitialised_shared_bytes"
).split()

SHARED_BASE = 1024  # from sm_80 on, the first kilobyte is the system's


def header() -> str:
    lines = ["#pragma once", "#include <cstdint>", f"constexpr int SHARED_BASE = {SHARED_BASE};"]
    for enum in (Op, Type, Space, Rounding, Mode, Flag, Special, Kind):
        members = ", ".join(f"{member.name} = {member.value}" for member in enum)
        lines.append(f"namespace {enum.__name__} {{ enum : int {{ {members} }}; }}")
    records = {
        "Instruction": INSTRUCTION_FIELDS,
        "Settings": SETTINGS_FIELDS,
        "Counters": COUNTER_FIELDS,
    }
    lines += [f"struct {name} {{ int64_t {', '.join(own)}; }};" for name, own in records.items()]
    return "\n".join(lines) + "\n"
