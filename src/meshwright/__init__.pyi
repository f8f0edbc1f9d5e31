# The public names. Type checkers read this file, and so does `lazy_loader` at run time.
from .config import Config as Config, DistributedConfig as DistributedConfig, load_config as load_config
from .data.batches.datasets import Data as Data
from .errors import InputError as InputError, RunError as RunError
from .models.init import init_normal as init_normal, init_uniform as init_uniform
from .models.provider import ModelProvider as ModelProvider, Stage as Stage
from .observe.callbacks import Callback as Callback
from .observe.metrics import (
    Accuracy as Accuracy,
    Max as Max,
    Mean as Mean,
    Metric as Metric,
    Min as Min,
    Sum as Sum,
)
from .observe.trackers import Tracker as Tracker
from .own_loop.runtime import LoopRuntime as LoopRuntime, setup_distributed as setup_distributed
from .parallel.collectives import (
    exchange_over as exchange_over,
    gather_over as gather_over,
    scatter_sum_over as scatter_sum_over,
    sum_over as sum_over,
)
from .parallel.splits import split_parameter as split_parameter
from .parallel.tensor import split_columns as split_columns, split_rows as split_rows
from .runtime.environment import (
    get_local_rank as get_local_rank,
    get_rank as get_rank,
    get_world_size as get_world_size,
    is_main_process as is_main_process,
)
from .runtime.mesh import Axis as Axis
from .runtime.session import Runtime as Runtime
from .runtime.shards import Shard as Shard
from .tasks.distill import DistillTask as DistillTask
from .tasks.dpo import DPOTask as DPOTask
from .tasks.kto import KTOTask as KTOTask
from .tasks.language import LanguageTask as LanguageTask
from .tasks.reward import RewardTask as RewardTask
from .tasks.task import (
    Context as Context,
    Frozen as Frozen,
    Loss as Loss,
    Pass as Pass,
    Task as Task,
    Traits as Traits,
)
from .train.loop import Result as Result
from .train.trainer import Trainer as Trainer
from .weights.lazy import LazyTensor as LazyTensor
from .weights.mappers import (
    Cast as Cast,
    Chain as Chain,
    Concatenate as Concatenate,
    Mapper as Mapper,
    Rename as Rename,
    SideBySide as SideBySide,
    Split as Split,
    Stack as Stack,
    Transpose as Transpose,
    Unstack as Unstack,
)

__version__: str
