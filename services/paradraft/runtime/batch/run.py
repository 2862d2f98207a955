"""Answers the requests that have no result yet."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

from tqdm import tqdm

from paradraft.core.errors import UserError
from paradraft.core.settings.prompts import BatchSettings
from paradraft.gateway.dialects import dialect_of
from paradraft.gateway.dialects.base import Reply
from paradraft.runtime.batch.requests import ID_PREFIX, BatchRequest, read_requests
from paradraft.runtime.batch.results import Results, open_results
from paradraft.runtime.offline import OfflineModel
from paradraft.text.completion import ChoiceDelta
from paradraft.text.planning import JobPlan

log = logging.getLogger(__name__)


def run_batch(settings: BatchSettings) -> Results:
    requests = read_requests(settings)
    with open_results(settings.output_file, requests) as results:
        if results.num_written:
            log.info("%d of %d rows were done before.", results.num_written, len(requests))
        if results.num_written < len(requests):
            with closing(OfflineModel(settings)) as model:
                _answer(requests, results, model)
    return results


def _answer(requests: Sequence[BatchRequest], results: Results, model: OfflineModel) -> None:
    def plan_each() -> Iterator[tuple[int, JobPlan]]:
        for index in filter(results.lacks, range(len(requests))):
            request = requests[index]
            try:
                if isinstance(request.body, UserError):
                    raise request.body
                dialect = dialect_of(request.path)
                job, make_reply = dialect.parse(request.path, request.body, "", model.served)
                plan = model.plan(job)
            except UserError as error:
                results.add(index, error)
                bar.update()
                continue
            reply_id = dialect.routes[request.path].id_prefix + request.id.removeprefix(ID_PREFIX)
            replies[index] = make_reply(plan, reply_id)
            yield index, plan

    replies: dict[int, Reply] = {}
    deltas = defaultdict[int, list[ChoiceDelta]](list)
    bar = tqdm(
        total=len(requests),
        initial=len(requests) - sum(map(results.lacks, range(len(requests)))),
        unit="row",
        smoothing=0,
    )
    with bar, closing(model.run(plan_each())) as running:
        for index, news in running:
            if isinstance(news, ChoiceDelta):
                deltas[index].append(news)
            else:
                reply, own = replies.pop(index), deltas.pop(index, [])
                results.add(index, news or reply.whole(own))
                bar.update()
