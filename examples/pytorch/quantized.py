"""Sums a tensor with 8 bits on the wire for each element, and holds the error against its bound.

torchrun --nproc_per_node 3 examples/pytorch/quantized.py
"""

import torch
import torch.distributed as dist

from stayline.collectives import allreduce_quantized


def main() -> None:
    dist.init_process_group("stayline")
    torch.manual_seed(dist.get_rank())
    blocks = torch.randn(10_000, 128)
    exact, bounds = blocks.clone(), blocks.abs().amax(1, keepdim=True) / 127
    dist.all_reduce(exact)
    dist.all_reduce(bounds)

    allreduce_quantized([blocks], dist.ReduceOp.SUM).wait()

    if dist.get_rank() == 0:
        error = blocks - exact
        print(f"the error is {error.norm() / exact.norm():.2%} of the sum,", end=" ")
        print(f"and at worst {(error.abs() / bounds).max():.2f} of its bound")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
