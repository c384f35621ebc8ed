"""An H100 to compile for, on a machine that has none. Needs JAX's CUDA plugin."""

from typing import Any

from jax.experimental import topologies

ROUTE = "Compiled for an H100 and not run; peaks from XLA's buffer assignment, without autotuning."
MEMORY_BYTES = 84942979072
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}  # it would run kernels

# The 80 GB SXM card, as a GpuTargetConfigProto.
_H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {MEMORY_BYTES}  memory_bandwidth: 3352320000000  l2_cache_size: {50 * 2**20}
  shared_memory_per_core: {228 * 1024}
  shared_memory_per_block: {48 * 1024}  shared_memory_per_block_optin: {227 * 1024}
  registers_per_core_limit: {2**16}  registers_per_block_limit: {2**16}
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: {2**16 - 1}  block_dim_limit_z: {2**16 - 1}
}}
"""


def device() -> Any:
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    return topology.devices[0]
