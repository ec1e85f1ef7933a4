from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warps: int
    stages: int
    layers_per_turn: int = 1
    programs: int = 2


@dataclass(frozen=True)
class Configuration:
    forward: Tiling
    backward: Tiling | None = None
    split_fp32: bool = False


def candidates(chain, device, few_rows):
    return [Configuration(Tiling(64, 128, 4, 2), Tiling(64, 128, 8, 2) if chain.training else None)]


def last_resort(chain):
    return Configuration(Tiling(32, 64, 2, 1), Tiling(32, 64, 2, 1) if chain.training else None)


def compile_cost(chain):
    return 0
