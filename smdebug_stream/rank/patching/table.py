"""The table of every function of another library that we wrap, or call though it is private.

A target reads "module:path". It is wrapped once the script has imported the module. Where it can
be, that is a public module, from which the path leads on to whatever is private. A path that ends
in "a|b" takes the first of those that exists.

Every Python process of a job reads this file as it starts, so it imports no framework.
"""

from typing import NamedTuple


class Patch(NamedTuple):
    """One row of the table: functions that are wrapped alike, why, and what depends on them."""

    targets: tuple[str, ...]
    why: str
    lost: str
    """What the user loses if a target is missing. It completes "X is missing, so ..."."""
    private: bool = False
    """Whether a target is undocumented, and so may go in any release of its library."""


def _keras(*paths: str) -> tuple[str, ...]:
    """The same paths in Keras 3 and in tf-keras."""
    return tuple(f"{module}:{path}" for module in ("keras", "tf_keras") for path in paths)


_FSDP_GROUP = "torch.distributed.fsdp:_fully_shard._fsdp_param_group.FSDPParamGroup"
_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler"
_IN_FLIGHT = "torch.distributed._functional_collectives:AsyncCollectiveTensor"
_ZERO = "deepspeed.runtime.zero"
_STAGE_3 = f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3"
_GATHERER = f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator"
_OLD_SCALERS = "tf_keras:src.mixed_precision.loss_scale_optimizer"
_MULTI_WORKER = (
    "tensorflow.python.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended"
)
_TENSORBOARD_WRITERS = "torch.utils.tensorboard:SummaryWriter", "tensorboardX:SummaryWriter"
_NEEDS_A_HOOK = "this process is monitored only if the script makes a hook"

PATCHES: dict[str, Patch] = {
    # Signs that a process trains
    "autoattach.pytorch": Patch(
        (
            "torch.optim.optimizer:Optimizer.__init__",
            "torch.optim.optimizer:Optimizer.__setstate__",
        ),
        why="A process that makes or unpickles an optimizer trains.",
        lost=_NEEDS_A_HOOK,
    ),
    "autoattach.tensorflow": Patch(
        (*_keras("optimizers.Optimizer.__init__"), "tf_keras:optimizers.legacy.Optimizer.__init__"),
        why="A process that makes an optimizer trains.",
        lost=_NEEDS_A_HOOK,
    ),
    "autoattach.xgboost": Patch(
        ("xgboost.callback:CallbackContainer.__init__",),
        why="Every way to train a booster makes one of these.",
        lost=_NEEDS_A_HOOK,
    ),
    "autoattach.mxnet": Patch(
        ("mxnet.gluon.trainer:Trainer.__init__",),
        why="A process that makes a trainer trains.",
        lost=_NEEDS_A_HOOK,
    ),
    # Signs that a process is a rank, before it trains
    "startup.torch": Patch(
        ("torch.distributed.distributed_c10d:init_process_group",),
        why="Its arguments give the rank and the timeout.",
        lost="a rank that never joins is not named before the others time out",
    ),
    "startup.horovod": Patch(
        ("horovod.common.basics:HorovodBasics.init",),
        private=True,
        why="It starts a thread that uses the CPU whatever the script does.",
        lost="a rank that hangs before its first step seems to be at work",
    ),
    "startup.tensorflow": Patch(
        (f"{_MULTI_WORKER}._initialize_multi_worker",),
        private=True,
        why="It waits for the other workers, and holds the GIL meanwhile.",
        lost="a worker that waits for one that never joins seems to be stuck itself",
    ),
    "startup.spawn": Patch(
        ("torch.multiprocessing.spawn:_wrap",),
        private=True,
        why="It gets the number of a spawned process, which has no rank's variables.",
        lost="the line at which a spawned rank hangs before its rendezvous is unknown",
    ),
    # How a process ends
    "python.exit": Patch(
        ("sys:exit",),
        why="Exit handlers are told neither the status nor the exception that led to it.",
        lost="a rank that exits with an error status counts as finished",
    ),
    "python.excepthook": Patch(
        ("sys:excepthook",),
        why="It gets the exception that nothing caught, at the time at which it ends the script.",
        lost="a rank that ends with an exception counts as finished",
    ),
    "python.thread_excepthook": Patch(
        ("threading:excepthook",),
        why="It gets the exception that ends a thread, which may be the one that trains.",
        lost="a rank whose training thread ends with an exception counts as finished",
    ),
    "python.traceback": Patch(
        ("traceback:TracebackException.__init__",),
        why="A script that logs an exception may exit because of it, after its `except` block.",
        lost="such an exit is not explained",
    ),
    "python.os_exit": Patch(
        ("os:_exit",),
        why="It ends the process and runs no exit handler.",
        lost="a rank that leaves by os._exit counts as killed",
    ),
    "python.faulthandler": Patch(
        ("faulthandler:is_enabled",),
        why="Ray and some scripts enable their own only if none is, so ours must not show.",
        lost="a script's own faulthandler may print nothing",
    ),
    "crash.excepthook": Patch(
        ("sys:excepthook",),
        why="As `python.excepthook`, from the start. A script may replace it before it is a rank.",
        lost="an exception before the first step is noted only as the process exits",
    ),
    "crash.os_exit": Patch(
        ("os:_exit",),
        why="A process that is not a rank may call it as it handles an exception.",
        lost="that exception is not reported",
    ),
    "ray.task_start": Patch(
        ("ray._private.worker:Worker.record_task_log_start",),
        private=True,
        why="It is called as an actor's task begins.",
        lost="a Ray actor that is killed in a task, before its next step, counts as finished",
    ),
    "ray.task_end": Patch(
        ("ray._private.worker:Worker.record_task_log_end",),
        private=True,
        why="It is called as an actor's task ends. Ray kills an actor that is no longer needed.",
        lost="a Ray actor that is killed after its work counts as lost",
    ),
    "ray.task_error": Patch(
        (
            "ray.exceptions:RayTaskError.__init__",
            "ray.train.v2._internal.exceptions:UserExceptionWithTraceback.__init__",
        ),
        private=True,
        why="It is called as Ray catches the exception of a task, or of a training function.",
        lost="a Ray actor whose training raises an exception counts as finished",
    ),
    # Checkpoints
    "checkpoint.save": Patch(
        (
            "torch:save",
            "torch.distributed.checkpoint:save",
            "torch.distributed.checkpoint:async_save",
            "safetensors.torch:save_file",
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
            "lightning.fabric.plugins:TorchCheckpointIO.save_checkpoint",
            "lightning_fabric.plugins:TorchCheckpointIO.save_checkpoint",
            "deepspeed:DeepSpeedEngine.save_checkpoint",
            "tensorflow:train.Checkpoint._write|write",
            *_keras("Model.save", "Model.save_weights"),
            "xgboost:Booster.save_model",
        ),
        private=True,
        why="Their time is no wait for input, and a resume goes back to one of their steps."
        " Only TensorFlow's private method is given the checkpoint's whole name.",
        lost="such checkpoints are not seen, and their time counts as waiting",
    ),
    "checkpoint.rename": Patch(
        ("os:rename", "os:replace", "shutil:move", "pathlib:Path.rename", "pathlib:Path.replace"),
        why="Many scripts save under a temporary name. These are wrapped at the first save.",
        lost="a checkpoint that is renamed keeps its temporary name",
    ),
    "checkpoint.load": Patch(
        (
            "torch:load",
            "torch.distributed.checkpoint:load",
            "safetensors.torch:load_file",
            *_keras("Model.load_weights"),
        ),
        why="A new optimizer that follows one of these may be a resume.",
        lost="a resume within one process may not be checked",
    ),
    # PyTorch
    "torch.module_registry": Patch(
        (
            "torch.nn:Module.__setstate__",
            "torch.optim:Optimizer.__init__",
            "torch.optim:Optimizer.__setstate__",
        ),
        why="No hook tells of a new optimizer, or of a module that is copied or unpickled.",
        lost="a model's first step, or the names in a model that was copied, may be missing",
    ),
    "torch.export": Patch(
        ("torch.export._trace:_export_to_torch_ir",),
        private=True,
        why="A strict export fails while any global hook is on modules, so ours are lifted. The"
        " public function won't do: scripts import it by name before we attach.",
        lost="torch.export.export(strict=True) may fail",
    ),
    "torch.load_state_dict": Patch(
        ("torch.nn:Module.load_state_dict",),
        why="In a process that doesn't train, its result shows weights whose names match none.",
        lost="a generator that drops the weights that it is sent is found later, or not at all",
    ),
    "torch.scheduler": Patch(
        ("torch.optim.lr_scheduler:LRScheduler.__init__",),
        why="A schedule's length tells when the job will end.",
        lost="memory that grows may be reported though it lasts until the job's end",
    ),
    "transformers.generate": Patch(
        ("transformers.generation.utils:GenerationMixin.generate",),
        why="The model's calls inside it are tokens, and no evaluation.",
        lost="the first tokens of each generation count as batches of evaluation",
    ),
    "torch.backward": Patch(
        ("torch.autograd:backward",),
        why="No hook tells where a backward pass begins and ends, or what its loss is.",
        lost="losses and the times of backward passes are not recorded",
    ),
    "torch.add_param_group": Patch(
        ("torch.optim:Optimizer.add_param_group",),
        why="It tells of each new optimizer, and of each one that takes on more parameters.",
        lost="parameters that join an optimizer during training may not be recorded",
    ),
    "torch.scale": Patch(
        ("torch.amp:GradScaler.scale", f"{_SHARDED_SCALER}.scale"),
        why="Losses and gradients are divided by the loss scale before they are stored.",
        lost="under a GradScaler, losses and gradients are stored as they were scaled",
    ),
    "torch.unscale": Patch(
        ("torch.amp:GradScaler.unscale_", f"{_SHARDED_SCALER}.unscale_"),
        why="Gradients must be read while they still carry the scale.",
        lost="under a GradScaler, gradients may be stored too small",
    ),
    "torch.scaler_step": Patch(
        ("torch.amp:GradScaler.step", f"{_SHARDED_SCALER}.step"),
        why="The optimizer's hooks don't fire on a step that the scaler skips.",
        lost="a step that a GradScaler skips is merged with the next",
    ),
    "torch.clip": Patch(
        ("torch.nn.utils:clip_grad._clip_grads_with_norm_",),
        private=True,
        why="It has the largest norm allowed. Scripts import the public function by name.",
        lost="gradients that are clipped while they are still scaled are not found",
    ),
    "torch.graph_replay": Patch(
        ("torch.cuda:CUDAGraph.replay",),
        why="A replay runs no hook, and is the only sign that such a job is moving.",
        lost="a loop of CUDA graphs is taken for a hang",
    ),
    "torch.fsdp_wait": Patch(
        (
            f"{_FSDP_GROUP}.unshard",
            f"{_FSDP_GROUP}.wait_for_unshard",
            f"{_FSDP_GROUP}.finalize_backward",
        ),
        private=True,
        why="FSDP waits for other ranks in these, and has no hook for it.",
        lost="under FSDP, waiting for other ranks counts as computing",
    ),
    "torch.fsdp_reduce": Patch(
        (f"{_FSDP_GROUP}.post_backward",),
        private=True,
        why="It exchanges the gradients, which a pipeline leaves until after its last pass.",
        lost="under FSDP, the exchange counts as computing, and a pipeline's gradients are missing",
    ),
    "torch.collective_wait": Patch(
        (f"{_IN_FLIGHT}.trigger_wait", f"{_IN_FLIGHT}.wait"),
        private=True,
        why="Under tensor and expert parallelism, a rank waits for the others in these.",
        lost="under tensor parallelism, waiting for other ranks counts as computing",
    ),
    "torch.pipeline_wait": Patch(
        ("torch.distributed.pipelining:schedules._wait_batch_p2p",),
        private=True,
        why="Every schedule waits for the neighbouring stages in it.",
        lost="in a pipeline, a rank that waits for a slow one may be blamed too",
    ),
    "torch.pipeline_stage": Patch(
        ("torch.distributed.pipelining:stage._PipelineStageBase.forward_one_chunk",),
        private=True,
        why="A stage is no module, and only it knows how many ranks its pipeline has.",
        lost="a pipeline with no replicas is reported as having no known groups",
    ),
    "torch.inductor_call": Patch(
        ("torch._inductor.scheduler:Scheduler.codegen_extern_call",),
        private=True,
        why="It writes the call of a matrix product, after fusion, so our calls change no fusion.",
        lost="layer outputs inside torch.compile are not recorded",
    ),
    "torch.inductor_cache_key": Patch(
        ("torch._inductor.codecache:FxGraphHashDetails.__init__",),
        private=True,
        why="Code with our calls must be cached apart from code without, and by its layers' names.",
        lost="layer outputs inside torch.compile are not recorded",
    ),
    "torch.ddp_join": Patch(
        ("torch.nn.parallel:DistributedDataParallel._match_all_reduce_for_bwd_pass",),
        private=True,
        why="A rank that has run out of data calls it once for each of its peers' steps.",
        lost="under DDP.join, a rank that has run out of data falls behind in its count of steps",
    ),
    "torch.ddp_finalized": Patch(
        ("torch.distributed:Reducer._check_reducer_finalized",),
        private=True,
        why="It is called, and raises if DDP's exchange still waits for a parameter's gradient.",
        lost="a parameter that a rank leaves unused shows only as a hang",
    ),
    "torch.flight_recorder": Patch(
        ("torch:_C._distributed_c10d._dump_fr_trace",),
        private=True,
        why="It is called during a long wait, and lists Gloo's collectives.",
        lost="the collectives that ranks wait in under Gloo are not compared",
    ),
    "torch.nccl_flight_recorder": Patch(
        ("torch:_C._distributed_c10d._dump_nccl_trace",),
        private=True,
        why="It is called during a long wait, and lists NCCL's collectives.",
        lost="the collectives that ranks wait in under NCCL are not compared",
    ),
    "torch.loader_indices": Patch(
        ("torch.utils.data:dataloader._BaseDataLoaderIter._next_index",),
        private=True,
        why="It gives each batch's indices, in the main process.",
        lost="samplers that repeat their order, or overlap, are not found",
    ),
    "torch.loader_batch": Patch(
        ("torch.utils.data:dataloader._BaseDataLoaderIter.__next__",),
        private=True,
        why="What follows it shows whether a batch is for training.",
        lost="batches are not counted, and samplers that repeat or overlap are not found",
    ),
    "torch.horovod_synchronize": Patch(
        ("horovod.torch:optimizer._DistributedOptimizer.synchronize",),
        private=True,
        why="The all-reduce writes to the gradients until it returns. Horovod copies it into a"
        " new class for each optimizer, so it is wrapped there.",
        lost="under Horovod, waiting for other ranks counts as the optimizer's time",
    ),
    # Metrics that the script logs
    "logged.wandb": Patch(
        ("wandb.sdk.wandb_run:Run._log",),
        private=True,
        why="`wandb.log` is bound to the public method as a run begins, before we may attach.",
        lost="what is logged to W&B is not recorded",
    ),
    "logged.tensorboard": Patch(
        tuple(f"{writer}.add_scalar" for writer in _TENSORBOARD_WRITERS),
        why="It has a metric that the script logs.",
        lost="what is logged to TensorBoard is not recorded",
    ),
    "logged.tensorboard_group": Patch(
        tuple(f"{writer}.add_scalars" for writer in _TENSORBOARD_WRITERS),
        why="It has metrics that the script logs.",
        lost="groups of metrics that are logged to TensorBoard are not recorded",
    ),
    "logged.mlflow": Patch(
        ("mlflow.tracking.client:MlflowClient.log_metric",),
        why="`mlflow.log_metric` calls it, and scripts import that by name.",
        lost="what is logged to MLflow is not recorded",
    ),
    "logged.mlflow_batch": Patch(
        ("mlflow.tracking.client:MlflowClient.log_batch",),
        why="`mlflow.log_metrics` calls it, and scripts import that by name.",
        lost="groups of metrics that are logged to MLflow are not recorded",
    ),
    "logged.trainer": Patch(
        ("transformers.trainer_callback:CallbackHandler.on_log",),
        why="It has the metrics once a subclass of Trainer, such as TRL's, has added its own.",
        lost="what Trainer logs is recorded only if it goes to a tracker",
    ),
    "logged.lightning": Patch(
        tuple(
            f"{package}:trainer.connectors.logger_connector._LoggerConnector.log_metrics"
            for package in ("lightning.pytorch", "pytorch_lightning")
        ),
        private=True,
        why="It has the metrics of `self.log` once they are reduced, whatever the logger.",
        lost="what Lightning logs is recorded only if it goes to a tracker",
    ),
    # DeepSpeed
    "deepspeed.backward": Patch(
        ("deepspeed:DeepSpeedEngine.backward",),
        why="Losses and gradients are divided by the engine's loss scale before they are stored.",
        lost="under DeepSpeed's fp16, losses and gradients are stored as they were scaled",
    ),
    "deepspeed.step": Patch(
        ("deepspeed:DeepSpeedEngine._take_model_step",),
        private=True,
        why="It runs once for each update, also one that is skipped, and no optimizer's hook does.",
        lost="under DeepSpeed, no step is recorded",
    ),
    "deepspeed.wait": Patch(
        (
            "deepspeed:DeepSpeedEngine.allreduce_gradients",
            f"{_ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer.reduce_ipg_grads",
            f"{_STAGE_3}._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads",
            f"{_GATHERER}.fetch_sub_module",
        ),
        private=True,
        why="DeepSpeed waits for other ranks in these, and has no hook for it.",
        lost="under DeepSpeed, waiting for other ranks counts as computing",
    ),
    # TensorFlow and Keras
    "tensorflow.function": Patch(
        ("tensorflow:__internal__.function.Function.__call__",),
        private=True,
        why="Around a graph's run, Python is on the training thread and may raise.",
        lost="steps inside a tf.function can't be stopped or profiled, nor seen inside XLA",
    ),
    "tensorflow.gradient": Patch(
        ("tensorflow:GradientTape.gradient",),
        why="It shows that a forward pass trains, and has the loss and the local gradients.",
        lost="inputs, layer outputs, losses and local gradients are not recorded",
    ),
    "keras.layer": Patch(
        _keras("layers.Layer.__call__"),
        why="Keras has no hook for a layer's call.",
        lost="inputs and layer outputs are not recorded",
    ),
    "keras.fit": Patch(
        _keras("Model.fit", "Model.train_on_batch"),
        why="Inside these, a forward pass trains.",
        lost="Keras's own training loop is recorded only in part",
    ),
    "keras.evaluate": Patch(
        _keras("Model.evaluate"),
        why="Inside it, a forward pass is a batch of evaluation.",
        lost="evaluation is not recorded",
    ),
    "keras.predict": Patch(
        _keras("Model.predict"),
        why="Inside it, a forward pass is a batch of prediction.",
        lost="prediction is not recorded",
    ),
    "keras.loss": Patch(
        _keras("Model._compute_loss|compute_loss"),
        private=True,
        why="It has the labels, and the loss of an evaluation. Users override the public one.",
        lost="labels and the losses of evaluation are not recorded",
    ),
    "keras.batch_end": Patch(
        _keras(
            "callbacks.CallbackList.on_train_batch_end", "callbacks.CallbackList.on_test_batch_end"
        ),
        why="It has the batch's metrics, with no callback added to the script's.",
        lost="Keras's metrics of each batch are not recorded",
    ),
    "keras.epoch_end": Patch(
        _keras("callbacks.CallbackList.on_epoch_end"),
        why="It has the epoch's metrics, with no callback added to the script's.",
        lost="Keras's metrics of each epoch are not recorded",
    ),
    "keras.set_weights": Patch(
        _keras("Model.set_weights"),
        why="It refreshes a target network, which changes what the loss measures.",
        lost="the jump in the loss at such a refresh is taken for a spike",
    ),
    "keras.apply": Patch(
        ("keras:mixed_precision.LossScaleOptimizer.apply", "keras:optimizers.Optimizer.apply"),
        why="An update ends a step.",
        lost="no step is counted",
    ),
    "keras.apply_gradients": Patch(
        (
            "tf_keras:optimizers.Optimizer.apply_gradients",
            "tf_keras:optimizers.legacy.Optimizer.apply_gradients",
            f"{_OLD_SCALERS}.LossScaleOptimizer.apply_gradients",
            f"{_OLD_SCALERS}.LossScaleOptimizerV3.apply_gradients",
        ),
        private=True,
        why="An update ends a step.",
        lost="no step is counted",
    ),
    "keras.scale_loss": Patch(
        (
            "keras:mixed_precision.LossScaleOptimizer.scale_loss",
            "keras:optimizers.Optimizer.scale_loss",
            f"{_OLD_SCALERS}.LossScaleOptimizer.get_scaled_loss",
            f"{_OLD_SCALERS}.LossScaleOptimizerV3.get_scaled_loss",
        ),
        private=True,
        why="Losses and gradients are divided by the loss scale before they are stored.",
        lost="under a loss scale, losses and local gradients are stored as they were scaled",
    ),
    "keras.reduced_alone": Patch(
        ("keras:optimizers.Optimizer._backend_apply_gradients",),
        private=True,
        why="With one replica, it gets the gradients that are applied.",
        lost="gradients after the exchange are not recorded",
    ),
    "keras.reduced_by_strategy": Patch(
        ("keras:optimizers.Optimizer._all_reduce_sum_gradients",),
        private=True,
        why="Under a strategy, it returns the gradients that are applied.",
        lost="under a strategy, gradients after the exchange are not recorded",
    ),
    "keras.reduced_pairs": Patch(
        (
            "tf_keras:src.optimizers.optimizer._BaseOptimizer.apply_gradients",
            "tf_keras:optimizers.legacy.Optimizer._transform_gradients",
        ),
        private=True,
        why="It gets the gradients after the exchange, and before they are clipped.",
        lost="gradients after the exchange are not recorded",
    ),
    # XGBoost
    "xgboost.round": Patch(
        ("xgboost.callback:CallbackContainer.after_iteration",),
        why="It ends each round, with no callback added to the script's.",
        lost="a booster is recorded only if the script gives it a hook",
    ),
    # MXNet
    "mxnet.block": Patch(
        ("mxnet.gluon:Block.__call__",),
        why="Gluon has hooks for single blocks only.",
        lost="inputs, layer outputs and losses are not recorded",
    ),
    "mxnet.exchange": Patch(
        ("mxnet.gluon:Trainer.step", "mxnet.gluon:Trainer.allreduce_grads"),
        why="The gradients are still local as these begin.",
        lost="local gradients are not recorded",
    ),
    "mxnet.update": Patch(
        ("mxnet.gluon:Trainer._update",),
        private=True,
        why="It comes after the exchange, and ends a step.",
        lost="no step is counted",
    ),
    "mxnet.horovod_optimizer": Patch(
        ("horovod.mxnet:DistributedOptimizer._do_allreduce",),
        private=True,
        why="The optimizer that it wraps gets the gradients next, and may change them in place.",
        lost="under Horovod's DistributedOptimizer, gradients after the exchange are not recorded",
    ),
    # Elastic Horovod
    "horovod.elastic_entry": Patch(
        ("horovod.runner.elastic.worker:WorkerNotificationManager.init",),
        private=True,
        why="An elastic function calls it as it is entered. `hvd.elastic.run` itself won't do:"
        " scripts decorate with it before we attach.",
        lost="after a reset of Elastic Horovod, old and new workers may count steps differently",
    ),
    "horovod.elastic_reset": Patch(
        ("horovod.torch.elastic:shutdown", "horovod.tensorflow.elastic:shutdown"),
        private=True,
        why="Only a reset calls it under these names, before it waits for the new workers.",
        lost="a reset of Elastic Horovod does not begin a new attempt",
    ),
    # The profiler
    "profiler.loader_start": Patch(
        ("torch.utils.data:DataLoader.__iter__",),
        why="It starts the loader's workers.",
        lost="the time that a DataLoader takes to start is not recorded",
    ),
    "profiler.loader_wait": Patch(
        ("torch.utils.data:dataloader._BaseDataLoaderIter.__next__",),
        private=True,
        why="The training thread waits in it for the next batch.",
        lost="waits for a DataLoader are not recorded",
    ),
    "profiler.torch_begins": Patch(
        ("torch.profiler:profile.start", "torch.profiler:profile.step"),
        why="A process can have one profiling session, and the script's own comes first.",
        lost="a profile of ours may be in the way of the script's own",
    ),
    "profiler.torch_ends": Patch(
        ("torch.profiler:profile.stop",),
        why="Once the script's own session has ended, ours may start again.",
        lost="no PyTorch profile is taken after the script has taken one",
    ),
    "profiler.autograd_begins": Patch(
        (
            "torch.autograd.profiler:profile.__enter__",
            "torch.autograd.profiler:emit_nvtx.__enter__",
            "torch.autograd.profiler:emit_itt.__enter__",
        ),
        why="These older profilers need the process's one session too.",
        lost="a profile of ours may be in the way of the script's own",
    ),
    "profiler.tensorflow_begins": Patch(
        (
            "tensorflow:profiler.experimental.start",
            "tensorflow:profiler.experimental.Profile.__enter__",
            "tensorflow:summary.trace_on",
        ),
        why="A process can have one profiling session, and the script's own comes first.",
        lost="a profile of ours may be in the way of the script's own",
    ),
}
