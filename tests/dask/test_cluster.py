"""Two worker processes on the loopback interface."""

import collections
import runpy
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin, as_completed, futures_of
from numpy.testing import assert_allclose, assert_array_equal

import inloco as il
from benchmarks.published import catalogue
from inloco.dask import map_batches
from tests.helpers.environment import needs_models
from tests.helpers.layered_models import layered
from tests.helpers.onnx_models import reference

MEMORY_LIMIT = 500 << 20


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "memory_limit": MEMORY_LIMIT, "host": "127.0.0.1"}
    with (
        LocalCluster(n_workers=2, dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):

        class Arrivals(WorkerPlugin):
            count = 0

            def transition(self, key, start, finish, **_):
                self.count += finish == "memory" and "weights-" in str(key)

        client.register_plugin(Arrivals(), name="arrivals")
        yield client


def counts(client):
    """For each worker: its counters, and how often weights came to it."""
    return client.run(
        lambda dask_worker: collections.Counter(il.stats(), weights=dask_worker.plugins["arrivals"].count)
    )


def growth(client, before):
    return [after - before.get(address, collections.Counter()) for address, after in counts(client).items()]


def ending_a_worker(client, array):
    """Computes the array, and ends the worker that has the first chunk as soon as that is done."""
    array = client.persist(array)
    chunks = futures_of(array)
    first = next(as_completed(chunks, loop=client.loop))
    (victim, *_) = client.who_has([first])[first.key]
    assert not all(each.done() for each in chunks)
    (nanny,) = (each for each in client.cluster.workers.values() if each.worker_address == victim)
    client.sync(nanny.process.process.kill)
    values = client.compute(array).result()
    client.wait_for_workers(2)
    assert victim not in client.nthreads()
    return values


@pytest.mark.thorough
def test_an_array_larger_than_the_workers_memory(client):
    chain = il.jit(lambda x, gain: il.clip(il.leaky_relu(x * gain - 300, 0.25), -50, 900))
    row = np.arange(1 << 11, dtype=np.float32)
    offsets = da.arange(1 << 18, chunks=1 << 11, dtype="float32")[:, None] % 8
    large = offsets + row
    assert large.nbytes > 2 * 2 * MEMORY_LIMIT
    before = counts(client)
    total = client.compute(chain(large, 0.5).sum(dtype="float64")).result()
    scaled = (np.arange(8)[:, None] + row) * 0.5 - 300
    assert total == np.clip(np.maximum(scaled, scaled / 4), -50, 900).sum() * (1 << 15)
    assert [(each["plans"], each["traces"]) for each in growth(client, before)] == [(1, 0)] * 2


def test_errors_arrive_whole(client):
    x = np.ones((40, 6), np.float32)
    x[33, 4] = -2
    functions = (lambda x: il.sqrt(x.T), lambda x: il.take(np.arange(1), x.astype("int64") - 1))
    for function in (il.jit(each, check_numerics=True) for each in functions):
        with pytest.raises(il.InlocoError) as expected:
            function(x)
        with pytest.raises(expected.type) as caught:
            client.compute(function(da.from_array(x, (16, 4)))).result()
        assert (str(caught.value), vars(caught.value)) == (str(expected.value), vars(expected.value))


def test_a_function_in_tasks_of_the_users_own_is_planned_once(client):
    function, x = il.jit(lambda x: x * 3 + 1), np.arange(400.0)
    before = counts(client)
    assert_array_equal(
        client.compute(da.from_array(x, 20).map_blocks(function, meta=x[:0])).result(), x * 3 + 1
    )
    assert max(each["plans"] for each in growth(client, before)) == 1


def test_workers_on_one_machine_share_its_cores(client):
    def share():
        from unittest import mock

        from inloco._dask import threads

        with mock.patch.object(threads, "thread_count", lambda requested: requested or 12):
            return threads.threads_for(None, 100)

    assert client.submit(share).result() == 6


def test_a_model_is_sent_once_and_outlives_a_worker(client):
    model, _, _ = layered("product")
    x = np.random.default_rng(0).normal(size=(1000, 300)).astype("f4")
    program = il.load(model)
    result, expected = map_batches(program, x, batch_size=20), program(x)
    assert_allclose(expected, reference(model, {"v0": x})["v8"], atol=1e-4 * np.ptp(expected))
    before = counts(client)
    assert_array_equal(client.compute(result).result(), expected)
    grown = growth(client, before)
    assert max(each["weights"] for each in grown) == max(each["plans"] for each in grown) == 1
    assert_array_equal(ending_a_worker(client, map_batches(program, x, batch_size=10)), expected)


@needs_models
@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_minilm_embeds_as_one_process_does(client):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embed_sentences.py"))
    feeds = example["tokenise"]([f"{each} {number}" for number in range(50) for each in example["SENTENCES"]])
    model = il.load(catalogue.MINILM.fetch())

    @il.jit
    def embed(input_ids, attention_mask, token_type_ids):
        return example["pool"](model(input_ids, attention_mask, token_type_ids), attention_mask)

    assert_array_equal(ending_a_worker(client, map_batches(embed, feeds, batch_size=8)), embed(**feeds))
