"""A heal that fails midway goes on from where it was."""

import ctypes
import logging
import mmap
import re

import torch

from support import assert_identical, eventually, loss_of, make_data, make_model, weights


class FaultyMemory:
    """State whose two pages are one, until a heal has written to them and failed its checksum."""

    def __init__(self, file):
        self._file = file
        file.truncate(2 * mmap.PAGESIZE)
        self.tensor = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int32)
        self._map_second_page(0)

    def _map_second_page(self, offset):
        fixed = 0x10
        ctypes.CDLL(None).mmap(
            ctypes.c_void_p(self.tensor.data_ptr() + mmap.PAGESIZE),
            ctypes.c_size_t(mmap.PAGESIZE),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | fixed,
            self._file.fileno(),
            ctypes.c_long(offset),
        )

    def state_dict(self):
        if self.tensor.any():
            self._map_second_page(mmap.PAGESIZE)
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor.copy_(state["tensor"])


def test_a_model_and_an_optimizer_s_new_state_come_only_once(job, caplog, tmp_path):
    caplog.set_level(logging.INFO, "stayline")
    numbers = torch.arange(mmap.PAGESIZE // 2, dtype=torch.int32)

    def script(replica):
        layers = torch.nn.Linear(5, 20000), torch.nn.Linear(20000, 1)
        model = make_model(*layers, seed=replica.index)
        optimizer = torch.optim.Adam(model.parameters())
        if replica.index == 0:
            loss_of(model, make_data(4).tensors).backward()
            optimizer.step()
            optimizer.zero_grad()
            replica.manager.load_state_dict({"step": 5, "batches_committed": 9})
        # Pieces come in the order of their names.
        last = {"tensor": numbers} if replica.index == 0 else faulty
        replica.manager.register(model=model, optimizer=optimizer, z=last)
        for step in replica.manager.steps(6):
            with step:
                pass
        state = [t.flatten().cpu() for one in optimizer.state.values() for t in one.values()]
        return torch.cat([weights(model), *state])

    with (tmp_path / "memory").open("w+b") as file:
        faulty = FaultyMemory(file)
        states = job.run(script, count=2)
    assert_identical(states)
    assert torch.equal(faulty.tensor, numbers)
    eventually(lambda: "joined at step 5" in caplog.text)
    assert caplog.text.count("fails its checksum") > 0
    [kept] = re.findall(r"the heal has kept ([\d.]+) MB", caplog.text)
    assert abs(float(kept) - states[0].nbytes / 1e6) < 0.001
