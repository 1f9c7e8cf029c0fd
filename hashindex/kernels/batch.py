"""The order in which a batch is answered.

Queries that prefer the same group of buckets go together, so that they find each other's codes and
rows in the processor's cache. Each query's work, and so its result, is the same in any order.
"""

from hashindex.kernels.distances import take_query
from hashindex.kernels.language import Ptr, f32, kernel
from hashindex.kernels.records import Job
from hashindex.kernels.route import project, quantize_projected, score_rows
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.select import find_cutoff, key_number, pick, sort_keys
from hashindex.kernels.simd import as_u8, floats, load_floats, store
from hashindex.kernels.tables import prefetch_bytes


@kernel
def order_queries(job: Job, scratch: Scratch, queries: Ptr[f32], count: int) -> int:
    """Project the queries into scratch.batch_points, and sort their keys into scratch.batch_order.
    Gives 0, or -1 less the position of one that is not finite.
    """
    model, costs, positions = job.model, scratch.group_costs, scratch.positions
    vectors, width = (model.groups + 15) >> 4, model.reduced_dim
    for query in range(count):
        if not take_query(job, scratch, queries + job.width * query):
            return -1 - query
        project(job, scratch, model)
        quantize_projected(scratch, model)
        for j in range(0, width, 16):
            store(scratch.batch_points + (width * query + j), load_floats(scratch.projected + j))
        score_rows(scratch, model, model.group_router, scratch.identity, model.groups, costs)
        pick(costs, vectors, find_cutoff(scratch, costs, vectors, 1), positions)
        scratch.batch_keys[query] = positions[0] << 32 | query
    sort_keys(scratch.batch_keys, count, scratch.batch_order)
    return 0


@kernel
def take_in_order(job: Job, scratch: Scratch, queries: Ptr[f32], count: int, turn: int) -> int:
    """Take the query whose turn it is, with its projection, and give its position."""
    points, width = scratch.batch_points, job.model.reduced_dim
    query = key_number(scratch.batch_order[turn])
    following = key_number(scratch.batch_order[min(turn + 1, count - 1)])
    prefetch_bytes(as_u8(queries + job.width * following), 4 * job.width)
    prefetch_bytes(as_u8(points + width * following), 4 * width)
    take_query(job, scratch, queries + job.width * query)
    for j in range(0, width, 16):
        store(scratch.projected + j, load_floats(points + (width * query + j)))
    store(scratch.projected + width, floats(0.0))
    return query
