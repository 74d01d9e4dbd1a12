"""The rules that pick the tile sizes and the pipeline depth of a dense GEMM on Hopper."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from jax.experimental import pallas as pl

from pallas_ops.gemm.config import FEW_TOKENS, MAX_TILE_M, STRIP, VERY_FEW_TOKENS, Config, Problem
from pallas_ops.runtime import gpu

_SMEM_BYTES = 224 * 1024

_tile = partial(Config, consumers_n=1, consumers_k=1, consumer_k=STRIP, stages=0, by_token=True)
BY_TOKEN = {
    _tile(tile_m=128, strips=2, consumers_n=2): 1200,
    _tile(tile_m=192, strips=2, consumers_m=3): 880,
    _tile(tile_m=128, strips=3, consumers_m=2): 960,
    _tile(tile_m=128, strips=2, consumers_m=2, consumer_k=128): 1020,
    _tile(tile_m=128, strips=2, consumers_m=2): 700,
    _tile(tile_m=64, strips=2, consumers_n=2): 740,
    _tile(tile_m=128, strips=1, consumers_m=2, consumer_k=128): 640,
    _tile(tile_m=64, strips=2, consumers_k=2): 760,
    _tile(tile_m=64, strips=1, consumers_k=2, consumer_k=128): 820,
}
"""W8A8's tiles, and the cycles of a step in each. With so many sizes, one fills the last wave."""


def choose(problem: Problem) -> Config:
    if problem.bits == 16 and problem.m <= FEW_TOKENS:
        return _memory_bound(problem)
    if problem.m <= VERY_FEW_TOKENS and (config := _narrow(problem)):
        return config
    if config := _in_slices(problem):
        return config
    config = min([*_by_token(problem), *_by_column(problem)], key=partial(_cycles, problem))
    if problem.is_int4 and problem.m > FEW_TOKENS:
        return _running_on(problem, config)
    return _for_long_runs(problem, config) if config.by_token else config


def _memory_bound(problem: Problem) -> Config:
    """Where memory is the only bound, all blocks should run at once, on most of the SMs."""
    blocks, matrices = problem.items * pl.cdiv(problem.n, STRIP), problem.matrices
    config = Config(8 * pl.cdiv(problem.m, 8), 1, 1, 1, 256 // matrices, 3, 1, matrices)
    can_split = problem.k > config.tile_k and not gpu.is_simulated.value
    blocks_per_sm = blocks / gpu.sm_count()
    if can_split and blocks_per_sm <= 0.5:
        config = replace(config, split_k=2)
    if blocks_per_sm * config.split_k <= 0.7:  # So few blocks each need more bytes under way.
        config = replace(config, stages=4)
    is_plain = problem.items * matrices == 1 and not problem.promotes
    if is_plain and problem.m <= 16 and blocks_per_sm > 5:  # Memory serves longer runs faster.
        config = replace(config, consumer_k=512, stages=2)
    if matrices == 2 and 1.5 < blocks_per_sm <= 2:  # One wide block beats two narrow ones.
        config = replace(config, strips=2, stages=2)
    return replace(config, stages=min(config.stages, config.steps(problem)))


def _running_on(problem: Problem, config: Config) -> Config:
    """Running on holds a stage for longer, so the same memory is cut into twice as many.

    A step keeps at least two chunks, to unpack one during the other's product.
    """
    finer = replace(config, consumer_k=config.consumer_k // 2, runs_on=True)
    stages = min(2 * config.stages, finer.steps(problem))
    return replace(finer, stages=stages) if finer.consumer_k > STRIP and stages >= 4 else config


def _for_long_runs(problem: Problem, config: Config) -> Config:
    """W8A8 multicasts its weight over several waves.

    The tallest tile reads the weight too seldom to gain by that, and the deepest have too few
    stages to wait for another block.
    """
    paired = replace(config, multicast=2)
    gains = config.tile_m <= 128 and config.consumer_k == STRIP
    is_long = config.steps(problem) >= 16 and not gpu.is_simulated.value
    waves = [pl.cdiv(_blocks(problem, x), gpu.sm_count()) for x in (config, paired)]
    return paired if gains and is_long and 3 <= waves[0] == waves[1] else config


def _narrow(problem: Problem) -> Config | None:
    """On 4-bit integers, narrow blocks that share an SM hide each other's start and finish.

    They gain nothing if nearly all SMs would have two. They lose where unpacking is slower than
    memory, as it is for FP4 and on an H200.
    """
    if not problem.is_int4 or problem.items > 1 or gpu.is_h200() or gpu.is_simulated.value:
        return None
    per_sm, matrices = pl.cdiv(problem.n, STRIP) / gpu.sm_count(), problem.matrices
    split, stages = 1 + (per_sm <= 1), 3 + (per_sm <= 0.5)
    config = Config(8, 1, 1, 1, 512 // matrices, stages, split, matrices, runs_on=True)
    return config if 0.9 < per_sm * split <= 1.8 and config.steps(problem) >= stages else None


def _in_slices(problem: Problem) -> Config | None:
    """In FP8, strips that would leave many SMs idle in their last wave are cut along K.

    Two or three such blocks share an SM. Past three waves, the last one matters too little.
    """
    if problem.bits != 8 or problem.m > 16 or problem.items * problem.matrices > 1:
        return None
    per_sm = pl.cdiv(problem.n, STRIP) / gpu.sm_count()
    sliced = partial(Config, 8 * pl.cdiv(problem.m, 8), 1, 1)
    if per_sm > 1:
        configs = [sliced(1, 256, 2, 2)] if per_sm < 3 and 0 < per_sm % 1 <= 0.5 else []
    elif 0.45 < per_sm <= 0.5:  # Where nearly all SMs would have two, one twice the size is faster.
        configs = [sliced(2, 128, 4, 2)]
    else:
        splits = (n for n in (6, 4, 2) if 1.45 <= n * per_sm <= 1.8 or 2 < n * per_sm <= 2.5)
        configs = [sliced(1, 256, 2, split) for split in splits]
    is_long = problem.k >= (2048 if per_sm > 1 else 2560) and not gpu.is_simulated.value
    return next((config for config in configs if is_long and config.is_busy(problem)), None)


def _by_column(problem: Problem) -> Iterator[Config]:
    """Many tokens may be cut into any number of even tiles, so that some fill the last wave."""
    fewest = pl.cdiv(problem.m, MAX_TILE_M)
    counts = (1, 2, 4) if problem.m <= 128 else range(fewest, 5 * fewest + 1)
    heights = {8 * pl.cdiv(problem.m, 8 * count) for count in counts}
    # The interpreter cannot write to another block's shared memory.
    max_split = 1 if gpu.is_simulated.value else gpu.sm_count()
    splits = [split for split in (1, 2, 3, 4) if split <= max_split]
    matrices = problem.matrices
    # On few tokens, a block waits with two stages, and with four its first one comes late.
    least, most = (3, 3) if problem.m <= FEW_TOKENS else (2 + problem.promotes, 6)
    widths = [strips for strips in (1, 2, 4) if strips >= matrices]
    for tile_m, strips, split in itertools.product(sorted(heights), widths, splits):
        along_n = min(strips // matrices, 2)
        # With four along K, a gated pair in FP8 would leave room for too few stages.
        is_crowded = along_n == 1 and problem.has_large_runs
        consumers = 4 if tile_m <= 32 and strips > 1 and not is_crowded else 2
        own, along_k = strips // matrices // along_n, consumers // along_n
        if tile_m * own * matrices > 2 * (2 * STRIP if problem.promotes else MAX_TILE_M):
            continue
        if own > 1 and problem.m <= FEW_TOKENS and problem.has_large_runs:
            continue  # So few and wide blocks do not keep memory busy.
        for rows in (rows for rows in (512, 256, 128, 64) if rows >= problem.least_k):
            config = Config(tile_m, own, along_n, along_k, rows, 0, split, matrices)
            steps = config.steps(problem)
            stages = min(_stages_that_fit(problem, config), steps, most)
            can_fill = config.is_busy(problem) and config.tile_k <= problem.most_k
            if stages >= min(least, steps) and can_fill:
                yield replace(config, stages=stages)
                if split == 1 < max_split and problem.promotes and problem.m > tile_m:
                    yield replace(config, stages=stages, multicast=2)


def _by_token(problem: Problem) -> Iterator[Config]:
    """A gate and its up make one operand if they are the tile's only two strips.

    The largest stages find room for one more if the result leaves through a single buffer.
    """
    for config in BY_TOKEN if problem.promotes and problem.m > FEW_TOKENS else ():
        if problem.matrices == 2:
            if (config.strips, config.consumers_n) != (2, 1):
                continue
            config = replace(config, strips=1, matrices=2)
        steps = config.steps(problem)
        stages = min(_stages_that_fit(problem, config), steps, 6)
        can_share = config.strips > 1 and config.partials == 1 and not problem.adds_residual
        shares = can_share and stages < min(4, steps)
        if stages + shares >= min(3, steps):
            yield replace(config, stages=stages + shares, shares_buffer=shares)


def _blocks(problem: Problem, config: Config) -> int:
    return problem.items * math.prod(config.tiles(problem)) * config.cluster


def _stage_bytes(problem: Problem, config: Config, sharers: int = 1) -> float:
    weight = config.all_strips * STRIP * problem.bits / 8
    return config.tile_k * (2 * config.tile_m + weight / sharers)


def _stages_that_fit(problem: Problem, config: Config) -> int:
    results = config.tile_m * config.tile_n
    others = config.matrices * (config.partials - 1) * config.adders / config.parts
    free = _SMEM_BYTES - results * (2 + 4 * others)
    return int(free / (_stage_bytes(problem, config) + 2048))


def _cycles(problem: Problem, config: Config) -> float:
    """Predicts the time. The constants are fitted to timings on an H100 and an H200."""
    if config.by_token:
        return _cycles_by_token(problem, config)
    tiles_m, blocks, sms = config.tiles(problem)[0], _blocks(problem, config), gpu.sm_count()
    idle = sms // 11 if config.split_k > 2 else 0  # Larger clusters leave gaps.
    at_once = min(blocks, sms - idle)
    fragments = config.all_strips * config.tile_k // 16
    arithmetic = fragments * math.hypot(22, 0.46 * config.tile_m) + 325
    memory = fragments * 128 * problem.bits * at_once / (tiles_m * config.multicast) / 2570
    first_copy = _stage_bytes(problem, config) / 28
    from_l2 = _stage_bytes(problem, config, config.multicast) / 48 + 325
    if problem.promotes and problem.m <= FEW_TOKENS:
        from_l2 = _stage_bytes(problem, config) / 25 + 100
    elif problem.promotes:
        from_l2 = _stage_bytes(problem, config, config.multicast) / 55 + 100
        arithmetic = _promoting_cycles(config)
    elif problem.m <= 128:
        from_l2 = 0
    per_strip = min(18 * config.tile_m, 6 * config.tile_m + 400)
    sending = per_strip * config.all_strips * config.partials * (config.split_k > 1)
    block = 2100 + first_copy + config.steps(problem) * max(arithmetic, memory, from_l2) + sending
    # Thirds were in few of the timings, so they are taken only for a clear gain.
    return pl.cdiv(blocks, at_once) * block * (1.1 if config.split_k == 3 else 1)


def _cycles_by_token(problem: Problem, config: Config) -> float:
    """A last wave of few blocks waits less for memory, which serves 128 bytes of a row slower.

    L2 is a further bound over several waves. These constants are fitted on an H100 alone.
    """
    tile = replace(config, strips=config.strips * config.matrices, matrices=1)
    arithmetic = BY_TOKEN[replace(tile, stages=0, shares_buffer=False)]
    tiles_m, stage, sms = config.tiles(problem)[0], _stage_bytes(problem, config), gpu.sm_count()
    weight_bytes = 2 * config.all_strips * STRIP * config.tile_k
    memory = weight_bytes / tiles_m / (2140 if config.tile_k == STRIP else 2250)
    full_waves, last = divmod(_blocks(problem, config) - 1, sms)
    from_l2 = stage / 55 if full_waves and tiles_m > 1 else 0

    def wave(blocks: int) -> float:
        return 1700 + config.steps(problem) * max(arithmetic, blocks * memory, from_l2)

    return stage / 28 + full_waves * wave(sms) + wave(last + 1)


def _promoting_cycles(config: Config) -> float:
    """A consumer in W8A8 waits for each product, and adds it up before it starts the next."""
    chunk = config.strips * config.matrices * (5.5 * config.tile_m + 150)
    return chunk * config.consumer_k // STRIP * max(1, config.consumers / 3) + 200
