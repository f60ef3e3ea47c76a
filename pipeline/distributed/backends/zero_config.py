"""DeepSpeed's JSON: what the run dictates, and what a user's file may add. It does not load DeepSpeed."""

from typing import Any

from ... import storage
from ...config.schema import Config, flatten
from ...errors import TigerError

# Keys that change only how DeepSpeed communicates and reports.
HONOURED = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "comms_logger")
HONOURED_IN_ZERO = (
    "stage",
    "overlap_comm",
    "contiguous_gradients",
    "reduce_scatter",
    "reduce_bucket_size",
    "allgather_partitions",
    "allgather_bucket_size",
    "round_robin_gradients",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)
SWITCHES = {"enabled": False, "device": "none"}  # a section that is switched off asks for nothing
INSTEAD = {
    "train_batch_size": "Set train.batch_size",
    "train_micro_batch_size_per_gpu": "Set train.micro_batch",
    "gradient_accumulation_steps": "Set train.micro_batch",
    "optimizer": "Set train.lr_g and train.lr_d",
    "scheduler": "Set train.warmup_steps and train.decay_steps",
    "gradient_clipping": "Set train.max_grad_norm_g and train.max_grad_norm_d",
    "bf16": "Set train.precision, which keeps the weights in fp32",
}


def engine_config(config: Config, world_size: int) -> dict[str, Any]:
    path, passes = config.parallel.deepspeed_config, config.train.grad_accum_steps(world_size)
    settings: dict[str, Any] = {
        "train_batch_size": config.train.batch_size,
        "train_micro_batch_size_per_gpu": config.train.batch_size // world_size // passes,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 0.0,  # its default is 1
        "timers": {"throughput": {"enabled": False}},  # which wait for the GPU twice a step
    }
    zero = {"stage": config.parallel.zero_stage or 2, "reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
    # Or stage 3 replaces F.linear for the whole process, and a compiled penalty silently loses its gradient.
    zero["memory_efficient_linear"] = False
    zero["parameter_alignment"] = True  # compiled kernels take each weight to start on 16 bytes
    zero["stage3_param_persistence_threshold"] = 0  # or each small weight has an all-gather of its own
    wishes = storage.read_json(storage.resolve(path)) if path else {}
    if not isinstance(wishes, dict) or not isinstance(wishes.get("zero_optimization", {}), dict):
        raise TigerError(f"{path} should hold a JSON object, as should its zero_optimization.")
    for key, value in wishes.pop("zero_optimization", {}).items():
        if (
            key == "stage"
            and value != "auto"
            and value not in ([config.parallel.zero_stage] if config.parallel.zero_stage else [1, 2, 3])
        ):
            raise TigerError(
                f"zero_optimization.stage in {path} is {value!r}. "
                f"Make it the number 1, 2 or 3, and the same as parallel.zero_stage."
            )
        _take(zero, key, value, key in HONOURED_IN_ZERO, f"zero_optimization.{key} in {path}")
    for key, value in wishes.items():
        _take(settings, key, value, key in HONOURED, f"{key} in {path}")
    return {**settings, "zero_optimization": zero}


def _take(settings: dict[str, Any], key: str, value: Any, honoured: bool, where: str) -> None:
    switched_off = isinstance(value, dict) and any(flatten(value).get(k, ...) == off for k, off in SWITCHES.items())
    if value == "auto" or switched_off or (key in settings and value == settings[key]):
        return
    if not honoured:
        ours = f" (this run needs {settings[key]})" if key in settings else ""
        raise TigerError(f"{where} cannot be honoured{ours}. {INSTEAD.get(key, 'Remove it')}.")
    settings[key] = value
