"""One round of NN-descent: a row's neighbours' neighbours are likely to be its own."""

from hashindex.kernels.candidates import clear_seen, gather
from hashindex.kernels.distances import take_query
from hashindex.kernels.language import Ptr, exported, f32, i32, i64
from hashindex.kernels.records import Job
from hashindex.kernels.rerank import keep_best, rerank
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.search import clear_result, write_result
from hashindex.kernels.select import make_key


@exported
def search_two_hops(
    job: Job,
    scratch: Scratch,
    queries: Ptr[f32],
    count: int,
    ids: Ptr[i64],
    distances: Ptr[f32],
    graph: Ptr[i32],
    places: Ptr[i64],
    followed: int,
) -> None:
    """Improve each query's results, in place, by the neighbours of the first few that are
    `followed`. Those of a row are the k at `graph[places[row]]`, unless its place is -1.
    """
    k, segment, scratch.step = job.k, job.segments[0], 0
    for query in range(count):
        own, known = ids + k * query, scratch.picked_rows
        take_query(job, scratch, queries + job.width * query)
        clear_result(job, scratch, query)
        while scratch.found < k and own[scratch.found] >= 0:
            known[scratch.found] = row = own[scratch.found]
            scratch.top[scratch.found] = make_key(distances[k * query + scratch.found], row)
            scratch.found += 1
        scratch.sorted_count = old = scratch.found
        keep_best(job, scratch)
        scratch.candidate_count = scratch.reject_count = 0
        gather(scratch, segment, known, 0, old)  # so that they are not measured again
        for i in range(min(followed, old)):
            if places[own[i]] >= 0:
                gather(scratch, segment, graph + k * places[own[i]], 0, k)
        clear_seen(scratch)
        new = scratch.candidate_count - old
        for i in range(new):
            scratch.candidates[i] = scratch.candidates[old + i]
        if new > 0:
            rerank(job, scratch, segment, new, False)
        keep_best(job, scratch)
        write_result(job, scratch, own, distances + k * query)
