"""What two frameworks need in order to do on CPUs what they do on GPUs."""


def allow_fsdp_in_accelerate():
    """accelerate silently falls back to DDP on CPUs, although FSDP2 runs there."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    begin = AcceleratorState.__init__

    def begin_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        begin(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = begin_with_fsdp


def turn_off_shared_memory_in_deepspeed():
    """The extension takes over a minute to compile, and serves only ranks on one machine."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
