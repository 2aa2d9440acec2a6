"""What XLA's GPU compiler must know of a card. The figures are those of openxla/xla's target configs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    generation: int
    """The major number of its compute capability."""
    cores: int
    units_per_core: int
    gigahertz: float
    memory: int
    bandwidth: int
    cache: int
    shared_per_core: int

    def target_config(self) -> str:
        """A `GpuTargetConfigProto` as text."""
        fields = {
            "core_count": self.cores,
            "fpus_per_core": self.units_per_core,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "l2_cache_size": self.cache,
            "shared_memory_per_core": self.shared_per_core,
            "shared_memory_per_block_optin": self.shared_per_core - 1024,
            "shared_memory_per_block": 48 << 10,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048,
            "block_dim_limit_x": 2**31 - 1,
            **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
            **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        }
        features = "ACCELERATED_FEATURES" if self.generation >= 9 else "NONE"
        capability = f"cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }}"
        limits = " ".join(f"{name}: {value}" for name, value in fields.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {limits} {capability} }}"
        )


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 85100068864, 2039040000000, 40 << 20, 164 << 10),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 84942979072, 3352320000000, 50 << 20, 228 << 10),
    "b200": Card("NVIDIA B200", 10, 148, 128, 1.965, 191502876672, 7672320000000, 132644864, 228 << 10),
}
