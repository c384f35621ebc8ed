"""The names of the ways of computing a gradient on JAX, and the policy that each stands for."""

import jax

POLICIES = {  # of a `jax.checkpoint` around each block
    "checkpoint": None,
    "checkpoint, dots": jax.checkpoint_policies.dots_saveable,
    "checkpoint, unbatched dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}
WITH_CUDNN = ", cuDNN attention"  # ends the name of a method
# In the order in which they are tried, since the time may run out.
METHODS = ("plain", "memsaver", f"plain{WITH_CUDNN}", f"memsaver{WITH_CUDNN}", *POLICIES)
