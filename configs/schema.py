"""The type, range and default of every setting. `docs/settings.md` describes them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, to_builtins

from everstep.checkpoint.format import DEFAULT_DELTAS, DEFAULT_KEEP
from everstep.recovery.assignment import AuditSettings, Fault, ProviderName

FORMAT_VERSION = 1
MAX_PROCESSES = 512  # training processes on one host
MAX_HOSTS = 20_000
MAX_REPLICAS = 10_000
PLATFORM_DERIVED_SETTINGS = ("ranks_per_replica", "spare_replicas", "hosts")

LLAMA = "everstep.trainer.llama.Llama"
ADAMW = "torch.optim.AdamW"
CORPUS = "everstep.trainer.corpus.Corpus"

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Location = Annotated[str, Meta(min_length=1)]
WireDtype = Literal["float32", "bfloat16"]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of a group of settings. It rejects unknown names."""


class LlamaSettings(Section, frozen=True):
    """The arguments of the built-in model. The sizes come from a preset in `model/`."""

    dim: Positive
    layers: Positive
    heads: Positive
    kv_heads: Positive
    ffn_dim: Positive
    vocab_size: Positive | None = None
    rope_theta: Annotated[float, Meta(gt=0)] = 500_000.0
    dropout: Fraction = 0.0
    _target_: str = LLAMA


class AdamWSettings(Struct, frozen=True):
    """The validated arguments of `torch.optim.AdamW`. Other keys are passed to it unchanged."""

    _target_: str = ADAMW
    lr: Annotated[float, Meta(ge=0)] = 3e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Annotated[float, Meta(gt=0)] = 1e-8
    weight_decay: Annotated[float, Meta(ge=0)] = 0.1


class DataSettings(Section, frozen=True):
    _target_: str = CORPUS
    path: str | None = None
    text_field: str = "text"
    tokenizer: str | None = None
    token_dtype: str | None = None
    vocab_size: Positive | None = None
    seq_len: Positive = 128
    held_out: Fraction = 0.02


class TrainSettings(Section, frozen=True):
    steps: Positive = 200
    global_batch_size: Positive = 24
    micro_batch_size: Positive = 4
    seed: Annotated[int, Meta(ge=0, lt=1 << 62)] = 0
    warmup_steps: Count = 20
    final_lr_factor: Annotated[float, Meta(ge=0, le=1)] = 0.1
    clip_norm: Annotated[float, Meta(gt=0, le=1e30)] = 1.0
    eval_every: Positive = 100
    eval_samples: Positive = 64
    num_workers: Count = 0
    bf16: bool = False


class ChaosSettings(Section, frozen=True):
    faults: tuple[Fault, ...] = ()


class CheckpointSettings(Section, frozen=True):
    enabled: bool = True
    dir: Location | None = None
    every_steps: Positive | None = None
    keep: Positive = DEFAULT_KEEP
    keep_every_steps: Positive | None = None
    deltas: Count = DEFAULT_DELTAS
    memory_dir: Location = "/dev/shm"
    memory_every_steps: Positive | None = None


class PlatformSettings(Section, frozen=True):
    """The hardware layout, from a preset in `platform/`. A rack is one NVLink domain."""

    gpus_per_host: Annotated[int, Meta(ge=1, le=MAX_PROCESSES)] | None = None
    hosts_per_rack: Annotated[int, Meta(ge=1, le=MAX_HOSTS)] = 1
    spare_hosts: Count = 0  # in each rack
    reserve: Annotated[float, Meta(ge=0, le=1)] = 0.0  # reserve racks, as a fraction of the working racks


class HealthSettings(Section, frozen=True):
    enabled: bool = True
    quarantine_s: Seconds = 600.0


class PowerSettings(Section, frozen=True):
    budget_w: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    step_w: Annotated[float, Meta(ge=1, le=1e4)] = 25.0
    state_dir: Location = "/run/everstep"


class SlurmSettings(Section, frozen=True):
    options: tuple[str, ...] = ()


class KubernetesSettings(Section, frozen=True):
    image: Location | None = None
    claim: Location | None = None
    mount: Location = "/shared"
    name: Location | None = None
    namespace: Location | None = None
    rdma_resource: Annotated[str, Meta(pattern=r"^[a-z0-9.-]+/[\w.-]+$")] | None = "rdma/rdma_shared_device_a"
    rdma_count: Positive = 1
    labels: dict[str, str] = {}
    pod: dict[str, Any] = {}
    container: dict[str, Any] = {}


class Settings(Section, frozen=True):
    version: Annotated[int, Meta(ge=1, le=FORMAT_VERSION)] = FORMAT_VERSION
    script: str | None = None
    script_args: tuple[str, ...] = ()
    run_dir: Location = "runs/${now:%Y-%m-%d_%H-%M-%S.%f}"
    dry_run: bool = False
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 2
    spare_replicas: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] = 0
    ranks_per_replica: Positive = 1
    lanes: Positive | None = None
    lane_groups: tuple[Positive, ...] = ()
    deterministic: bool = True
    wire_dtype: WireDtype = "float32"
    process_group: ProviderName | None = None
    allow_nccl_sockets: bool = False
    threads: Annotated[int, Meta(ge=1, le=1024)] = 1
    hosts: Annotated[int, Meta(ge=1, le=MAX_HOSTS)] = 1
    address: Location | None = None
    inventory: Location | None = None
    control_group: str | None = None
    max_restarts: Count = 5
    min_replicas: Positive = 1
    min_replicas_wait_s: Seconds = 600.0
    patience_s: Annotated[float, Meta(ge=1, le=1e7)] = 4.0
    timeout_s: Seconds = 1800.0
    once_timeout_s: Seconds = 21600.0
    resume_from: Positive | Location | None = None
    skip_steps: tuple[Positive, ...] = ()
    audit: AuditSettings = AuditSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    chaos: ChaosSettings = ChaosSettings()
    platform: PlatformSettings = PlatformSettings()
    health: HealthSettings = HealthSettings()
    power: PowerSettings = PowerSettings()
    slurm: SlurmSettings = SlurmSettings()
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)
    # The sections of the built-in trainer. The last three are Hydra `_target_` nodes.
    train: TrainSettings = TrainSettings()
    model: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)


def get_defaults() -> dict[str, Any]:
    """Return the defaults before presets apply. Model sizes and `PLATFORM_DERIVED_SETTINGS` are `None`."""
    nodes = {"model": LlamaSettings(*[None] * 5), "optimizer": AdamWSettings(), "data": DataSettings()}  # type: ignore[arg-type]
    return {**to_builtins(Settings()), **to_builtins(nodes), **dict.fromkeys(PLATFORM_DERIVED_SETTINGS)}


class TrainerSettings(Section, frozen=True):
    """The settings that the launcher passes to the built-in trainer."""

    ranks: int
    train: TrainSettings
    model: dict[str, Any]
    optimizer: dict[str, Any]
    data: dict[str, Any]
    timeout_s: float
