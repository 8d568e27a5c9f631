"""Processes that stay joined in a gloo group on loopback, and run one function after another."""

import concurrent.futures
import datetime
import faulthandler
import multiprocessing
import os
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist

#: Where this process computes. All ranks share one GPU.
DEVICE = "cpu"


def _gather_on_the_host(tensor, *args):
    """PyTorch's functional all-gather crashes when gloo is given a tensor on a GPU."""
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_gather_into_tensor(tensor.cpu(), *args)).to(tensor.device)


def _join(store, rank, count, device):
    global DEVICE
    DEVICE = device
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    faulthandler.enable()
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "CUDA", _gather_on_the_host)
    patience = datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count, timeout=patience)
    return os.getpid()


def _run(function, *args):
    torch.manual_seed(0)
    torch.compiler.reset()
    warnings.simplefilter("ignore", DeprecationWarning)
    try:
        return function(*args)
    except BaseException:  # not every exception can be pickled
        raise AssertionError(traceback.format_exc()) from None


class Ranks:
    def __init__(self, count, device="cpu"):
        self.count, self.device, self.workers, self.pids = count, device, [], []

    def _start(self):
        self.folder, spawn = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn")
        self.workers = [concurrent.futures.ProcessPoolExecutor(1, spawn) for _ in range(self.count)]
        store = os.path.join(self.folder.name, "store")
        joining = [
            worker.submit(_join, store, rank, self.count, self.device) for rank, worker in enumerate(self.workers)
        ]
        self.pids = [future.result() for future in joining]

    def run(self, function, *args):
        """Each rank's result. After a failure the others may wait for ever, so all are started afresh."""
        if not self.workers:
            self._start()
        futures = [worker.submit(_run, function, *args) for worker in self.workers]
        done, _ = concurrent.futures.wait(futures, 300, concurrent.futures.FIRST_EXCEPTION)
        errors = [future.exception() for future in done if future.exception()]
        if errors or len(done) < self.count:
            self.stop()
            raise errors[0] if errors else TimeoutError("a rank did not finish")
        return [future.result() for future in futures]

    def stop(self):
        for process in multiprocessing.active_children():
            if process.pid in self.pids:
                process.kill()
        for worker in self.workers:
            worker.shutdown()
            self.folder.cleanup()
        self.workers, self.pids = [], []
