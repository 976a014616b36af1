"""rankmesh for PyTorch: the torch.distributed backend, and DDP that outlives its ranks."""

from rankmesh._register import register
from rankmesh.torch._group import Group, Step
from rankmesh.torch._sampler import Sampler
from rankmesh.torch._setup import communicator

register()

__all__ = ["Group", "Sampler", "Step", "communicator"]
