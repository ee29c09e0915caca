"""Runs a test on several ranks over gloo. They are forked, so that torch is imported only once."""

import datetime
import functools
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

torch.set_num_threads(1)  # A forked process could not use its parent's OpenMP threads.


def outcomes(size, body, **environment):
    """Each rank's result, or a `Failure` if it raised or died."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(size)]

    def rank_main(rank, folder):
        torch.set_num_threads(1)  # Remakes PyTorch's thread pool, before threads race to do so.
        os.environ.update({"TPKIT_TIMEOUT": "300", "GLOO_SOCKET_IFNAME": "lo", **environment})
        timeout = datetime.timedelta(seconds=300)
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timeout, world_size=size, rank=rank
        )
        try:
            outcome = body()
        except BaseException as error:  # pytest's failures are no `Exception`.
            outcome = Failure(type(error).__name__, str(error), traceback.format_exc())
        pipes[rank][1].send(outcome)

    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=rank_main, args=(r, folder)) for r in range(size)]
        for process in processes:
            process.start()
        results = []
        for process, (reader, _) in zip(processes, pipes):
            multiprocessing.connection.wait([reader, process.sentinel])
            results.append(reader.recv() if reader.poll() else Failure("died", "", "it died"))
        for process in processes:
            process.join()
    return results


class Failure(Exception):
    """What a rank raised: the type's name, the message and the traceback."""


def run(size, body, **environment):
    """The ranks' results. Fails with the first cause if any rank raised."""
    results = outcomes(size, body, **environment)
    failures = [result for result in results if isinstance(result, Failure)]
    if failures:
        raise AssertionError(min(failures, key=lambda f: f.args[0] == "PeerError").args[2])
    return results


def on_ranks(*sizes, **environment):
    """Makes a test run on each of `sizes` ranks in turn."""

    def decorate(test):
        @functools.wraps(test)
        def forked(**arguments):
            for size in sizes:
                run(size, functools.partial(test, **arguments), **environment)

        return forked

    return decorate


def over_both_transports(*sizes):
    """`on_ranks`, through shared memory and then over the process group, as a GPU's tensors go."""

    def decorate(test):
        @functools.wraps(test)
        def twice(**arguments):
            on_ranks(*sizes)(test)(**arguments)
            on_ranks(*sizes, TPKIT_SHARED_BYTES="0")(test)(**arguments)

        return twice

    return decorate


def seeded(*shape, seed=0, dtype=torch.float32):
    """Standard normal values, the same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
