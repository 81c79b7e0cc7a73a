"""The thresholds from which each pass pays, for each device. No result depends on them beyond its rounding.

Work is counted in additions. A field `..._launches` says from how much work a pass pays, in units of `launch_work`.
The weights of a cost model stand beside the model, and limits that the promised accuracy sets stand beside the sums
that they bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

Tile = tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Tuning:
    """The thresholds of one device."""

    # Every pass
    least_tuned_work: int = 4096  # below it a nest gets plain loops that serve every small shape
    serial_weight: int  # how much more the work of one parallel iteration counts towards that
    launch_work: int  # that takes as long as a launch
    long_axis: int = 64  # the extent from which an axis is likely to have several tiles

    # copy_transposed, copy_windows, copy_picked_rows
    least_transposed_bytes: float  # of an argument that is worth a row-major copy
    least_window_reads: int  # of each element of a bordered copy
    copies_masked_windows: bool  # masks cost enough for a copy to pay
    window_copy_launches: float = 0.02  # for the elements of the copy
    picked_rows_launches: float = 0.2  # for the reads of the rows

    # fold_scans, sparse_scatter
    least_folded_bytes: int = 2**26  # of a scan's history
    least_folded_ratio: int = 2  # of that to the arguments and the results
    least_folded_step: int  # entries, which repay a launch for each step where one launch would do for all
    least_folded_coupled_step: int  # likewise, where the entries of a step read each other's past
    least_cell_terms: int  # in a step's sums, from which a scan with several runs as a loop
    least_folded_pointwise_step: int  # likewise, where the loop is sure to be one launch too
    most_unfolded_bytes: int = 2**32  # beyond which a history is folded however short its steps are
    sparse_scatter_ratio: int = 16  # of a destination's elements to the terms of one step

    # store_picked
    most_picked_ratio: int = 8  # of a stored temporary to the arguments and the results
    most_entries_a_pick: int = 2  # beyond which it costs less to compute only those that are picked

    # keep_layers
    most_layer_ratio: int = 2  # of the kept layers to the arguments and the results
    least_layer_depth: int  # terms of each entry, which cost more than its way through memory
    least_layer_terms: int

    # check_first
    check_first_launches: tuple[float, float] = (2, 12)  # the least for the whole call, and the most for its checks
    checked_work_ratio: float = 4  # of the first to the second

    # inline_temporaries, fuse_nests, store_terms
    least_fused_work: int = 2**15
    scattered_work_weight: float  # how much more a term's arithmetic counts in a scatter, where few lanes share it

    # split_divided_axes
    longest_unrolled_period: int = 4
    most_unrolled_stores: int = 16

    # speculate_scales, speculate_mulz
    speculate_scales_launches: float = 8
    least_term_saving: int = 2  # the factor by which the terms must become fewer
    speculate_mulz_launches: float = 16
    speculate_subz_launches: float = 32  # for the number of differences
    least_work_an_output: int = 64  # that repays testing each output for NaN

    # hoist, hoist_inner_reducers, share_across_nests
    panel_bytes: int  # that any one scratch array may have, however small the arguments
    cached_panel_bytes: int  # that stay in the own cache of one processor
    hoist_launches: float = 8
    sharing_lookahead: int = 8  # nests that may share a value with one before them
    panel_rows: int = 128  # that a panel needs to be worth tiling
    least_hoisted_cost: int = 10  # a cheaper value is as quickly computed as loaded
    least_kept_cost: int  # likewise, for one that is needed just twice
    widest_staged: int  # columns of a product that one block spans, staging its operands; 0 without shared memory
    most_staged_cost: int = 32  # of an operand that is computed on its way to shared memory
    busy_iterations: int  # parallel iterations that keep the device busy
    inner_reducer_weight: int  # how much more work counts while too few iterations run it
    key_bounds_launches: float = 1  # in pairs of keys, each of which stands for a term of some cost
    carried_sum_work: int = 150  # that takes as long as adding a panel's sum to its total in memory

    # split_rows, single_pass, group_argmin, top_k
    fewest_rows: int  # for each to stay with one core or block
    cached_bytes: int  # of an array, whose second pass costs little anyway
    cached_row_bytes: int  # likewise, of one row
    piece_terms: tuple[int, int] = (32, 4096)  # where they lie far apart, and where side by side
    argmin_group: int = 8  # terms
    least_grouped_terms: int  # that repay the second search, whose reads are gathers
    kept_ranks: tuple[int, ...] = (1, 2, 4, 6, 8, 10, 12, 16, 24, 32)  # the lengths of a sorted list in registers
    ranks_a_counting_pass: float = 4  # that sorted lists find in the time of one pass of a bisection
    enough_rankings: int  # lists that keep the device busy
    rank_group: int = 16  # terms
    rank_group_of_reads: int  # likewise, where every term is read from memory
    groups_a_rank: int  # the fewest that repay the second search
    ranked_piece: tuple[int, int] = (32, 8)  # the fewest terms for each rank: plain ones, and extremes of groups

    # split_ordered_sums
    long_ordered_sum: int = 1024  # terms
    enough_ordered_sums: int  # that keep the device busy, even in the large tiles of a product

    # fuse_column_sums
    fusion_launches: float = 8
    most_fused_sums: int = 32
    short_column_axis: int = 8  # whose every element gets a sum of its own
    least_shared_cost: int = 10  # of the work on each term that the two nests have in common
    fusion_gain: float = 0.9  # the share of the two nests' time that the joint one must get below
    column_partial_bytes: int = 2**23  # that the partial sums may take, however small the arguments
    threads_a_processor: int  # in all its blocks; a CPU's block is one

    # blas: below these a tiled nest wins, as it fuses what follows and on a CPU wakes no second pool of threads
    blas_least_side: int
    blas_least_terms: int
    blas_paneled_sum: int = 256  # terms, from which a product that is too large to store goes to BLAS in panels
    blas_longest_sum: int = 8192  # real terms in one call, unless the promised accuracy allows fewer
    blas_busy_outputs: int = 2**21  # fewer leave a GPU idle unless the sum is cut too

    # tile, on a GPU: the elements that a thread takes along one axis
    thread_tiles: tuple[int, ...] = (1, 2, 4, 8)
    long_half_tiles: tuple[int, ...] = (16, 32)  # further ones, along a loop that streams halves

    # tensor_cores. A tile is its rows, its columns, the slots of its pipeline, and the blocks on a multiprocessor
    least_half_product: tuple[int, int] = (8, 2**22)  # its shortest side, and its terms in all
    least_split_product: tuple[int, int] = (64, 2**32)
    least_hidden_side: int = 64  # of a product that costs a stored array to bring out of a sum or a scatter
    hidden_product_launches: float = 2
    least_scattered_depth: int = 128  # terms of all the products in one term of a scatter that is cut into panels
    stored_score_terms: int = 1024  # that take as long as to write a score and read it again
    launch_terms: int = 2**32  # that take as long as a launch
    least_group_rows: int = 16  # on average, of a grouped product
    most_grouped_side: int = 63  # rows that share one key. More fill a tile without being sorted
    grouping_cost: int = 64  # of testing one row against one group, in terms of the product
    least_used_share: float = 1 / 16  # of a product or a stored operand, below which a band is left to other passes
    tensor_panel_bytes: int = 96 * 2**20  # of a stored operand
    most_stored_pairs: int = 2**22  # of an operand that a chain could compute in registers
    shortest_stream: int = 8  # of a chain
    shortest_split_stream: int = 32  # in single precision, where its scores are shallow
    deepest_resident: int = 256  # terms of a score whose left operand stays in shared memory
    shortest_piece: int = 8  # steps of a sum that is cut to fill the device
    fallback_partials: int = 2**20  # partial results that a fallback may have room for
    most_fallback_work: int = 1400  # for each term of its reducers, above which a fallback stores what it would repeat
    most_gated_blocks: int = 2**11  # of a launch that seldom runs. Above that, each block takes several turns
    gated_turns: int = 32
    product_tiles: tuple[Tile, ...] = (
        *((128, 256, 4, 1), (256, 128, 4, 1), (128, 128, 3, 2), (128, 128, 4, 1)),
        *((128, 64, 4, 2), (128, 64, 4, 1), (64, 64, 4, 2), (64, 32, 4, 1)),
    )
    chain_tiles: tuple[Tile, ...] = (  # the best first
        *((128, 128, 2, 2), (128, 64, 3, 2), (128, 128, 3, 1), (128, 64, 3, 1)),
        *((128, 32, 3, 1), (64, 64, 2, 1), (64, 32, 2, 1)),
    )

    # scatter, filtered_sums
    filtered_sums_launches: float = 0.1
    shared_scatter_launches: float = 4  # for a CPU to share the terms out among its cores
    contended_scatter_launches: float = 0.02  # for a GPU to add into copies
    counted_scatter_launches: float = 8  # for counting the terms of each row, to add only the crowded ones wide
    disjoint_rows_launches: float = 0.5  # for the elements of the destination
    largest_private_copy: int = 2**20  # bytes, on a CPU
    private_copies_bytes: int = 2**25  # of all copies of larger destinations with short rows
    most_private_copies: int = 64
    shortest_counted_row: int = 8  # elements; shorter ones cost as much to count as to add wide
    short_row_group: int = 64  # elements of neighbouring rows that may share a count
    fallback_threads: int = 2**19  # even the blocks that find their flag clear take time to start
    most_filtered_rows: int
    most_filtered_rows_if_atomic: int
    owned_elements: int = 4096  # in one run of the destination that a CPU thread owns
    enough_owners: int = 2**16  # GPU threads that each add to elements of their own
    short_owned_loop: int = 32  # terms that even a few such threads may as well take in order
    uncontended_elements: int = 2**17  # over which a GPU's atomics no longer queue

    # resident_loops
    least_resident_steps: int = 16  # a shorter loop keeps launches whose code serves every small shape
    longest_resident_sum: int = 1024  # terms; a longer one is finished after the loop, if it can be
    most_resident_sequences: int  # of a scan; more keep the device busy with a thread for each

    # step_by_step, parallel_scan
    enough_sequences: int
    large_step: int  # work; on a GPU, for each sequence
    shortest_warp_scan: int = 32  # steps
    shortest_segment: int = 512  # steps, for a warp; a thread takes a sixteenth
    fewest_segments: int = 8  # that repay reading each twice
    busy_scan_threads: int = 2**17

    # tile, stage_tiles, and the passes over tiled nests
    launch_cycles: int  # on a CPU, the least work worth a block of its own
    block_cycles: int = 10_000  # that make a block worth handing to a CPU's thread
    cycles_to_go_parallel: int = 40_000
    cycles_to_specialise: int  # on whether tiles divide their axes
    most_edge_share: float = 1 / 24  # of the warps, in which a test may fail that the interior does without
    fewest_unmasked: int = 4  # tests of accesses that an interior must be rid of
    unsplit_fallback_blocks: int = 32  # from which a GPU's flagged launch is not cut into chunks
    transposed_side: int = 64  # of a block's square
    least_staged_side: int = 8
    staged_blocks: tuple[range, ...] = (range(96, 257), range(48, 96))  # threads; the first range that has a tile
    stage_depths: tuple[int, ...] = (32, 16, 8)  # terms
    least_staged_accumulators: int = 16
    least_record_bytes: int = 2**22  # of an array whose short rows are written through shared memory
    least_prefetched_bytes: int  # of an array that is taken to come from memory


CPU_TUNING = Tuning(
    least_folded_step=2**15,
    least_folded_pointwise_step=2**8,
    least_cell_terms=2**14,
    least_folded_coupled_step=2**12,
    least_layer_depth=32,
    least_layer_terms=2**20,
    scattered_work_weight=4,
    serial_weight=0,
    launch_work=8 * 4096,
    least_transposed_bytes=2**20,
    least_window_reads=16,
    copies_masked_windows=True,
    panel_bytes=2**23,
    cached_panel_bytes=2**19,
    least_kept_cost=24,
    widest_staged=0,
    busy_iterations=128,
    inner_reducer_weight=1,
    fewest_rows=32,
    cached_bytes=2**22,
    cached_row_bytes=2**19,
    least_grouped_terms=1024,
    enough_rankings=256,
    rank_group_of_reads=16,
    groups_a_rank=32,
    enough_ordered_sums=128,
    threads_a_processor=8,
    blas_least_side=512,
    blas_least_terms=2**33,
    most_filtered_rows=8,
    most_filtered_rows_if_atomic=8,
    enough_sequences=32,
    most_resident_sequences=8,
    large_step=200_000,
    launch_cycles=20_000,
    cycles_to_specialise=500_000,
    least_prefetched_bytes=2**21,
)

CUDA_TUNING = Tuning(
    least_folded_step=2**22,
    least_folded_pointwise_step=2**14,
    least_cell_terms=2**20,
    least_folded_coupled_step=2**14,
    least_layer_depth=128,
    least_layer_terms=2**28,
    scattered_work_weight=1,
    serial_weight=16,
    launch_work=2000 * 4096,
    least_transposed_bytes=math.inf,
    least_window_reads=64,
    copies_masked_windows=False,
    panel_bytes=65 * 2**20,
    cached_panel_bytes=2**62,
    least_kept_cost=64,
    widest_staged=80,
    busy_iterations=2**14,
    inner_reducer_weight=256,
    fewest_rows=256,
    cached_bytes=2**25,
    cached_row_bytes=2**18,
    least_grouped_terms=512,
    enough_rankings=2**16,
    rank_group_of_reads=8,
    groups_a_rank=8,
    enough_ordered_sums=2**18,
    threads_a_processor=4096,
    blas_least_side=48,
    blas_least_terms=2**24,
    most_filtered_rows=64,
    most_filtered_rows_if_atomic=4,
    enough_sequences=2**14,
    most_resident_sequences=2**14,
    large_step=400,
    launch_cycles=6000,
    cycles_to_specialise=20_000,
    least_prefetched_bytes=2**22,
)
