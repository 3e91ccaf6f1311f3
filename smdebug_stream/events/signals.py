"""What a rank knows of its training loop at a step, apart from tensors and times."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from .field_types import Count, Finite, Name

MAX_LISTED = 256
"""How many learning rates, or models, one step may list."""
_Names = Annotated[tuple[Name, ...], Meta(max_length=MAX_LISTED)]
MAX_COPIES = 4


class CopyState(Struct, frozen=True, kw_only=True, gc=False):
    """How an untrained copy of a model compares with it, in a sample of one matrix.

    The shares are of that sample's values, and the changes are since the last step ended.
    """

    name: Name
    """Its class, and the line that first called it."""
    ran: bool = True
    was_written: bool = False
    """Whether it was updated in place, if only to the same values. `.data` hides that."""
    in_16_bits: bool = False
    moved: float = 0.0
    """The share that has changed."""
    behind: float = 1.0
    """The share that equals the model's neither before nor after this step's update."""
    stuck: float = 0.0
    """The share that has not changed, though it is over 2% from the model's."""
    norm: float = 1.0
    model_norm: float = 1.0


class Signals(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The state of one rank's training loop at one step: learning rates, memory and the like.

    What its framework doesn't show is None, or empty.
    """

    learning_rates: Annotated[tuple[float, ...], Meta(max_length=MAX_LISTED)] = ()
    """Of each group of parameters, in all optimizers that have stepped since the last step."""
    kept_gradients: bool | None = None
    """Whether every backward pass of the step added to a gradient that was there before."""
    optimizer_had_gradients: bool | None = None
    """Whether any parameter that the optimizer holds had a gradient as it stepped."""
    updates_in_16_bits: bool | None = None
    """Whether the optimizer adds to 16-bit weights, and keeps nothing of what rounds away."""
    optimizer_had_state: bool | None = None
    """Whether the optimizer that counts the steps had moments, or the like, as it began."""
    optimizer_steps: Count | None = None
    """How many steps it had made by then, by its own count."""
    gradient_over_moment: float | None = None
    """The squared gradient over Adam's second moment, in two small tensors. It is usually 1."""
    loss_scale: float | None = None
    batches: Count | None = None
    """How many batches the step has drawn from data loaders."""
    batches_left: Count | None = None
    """How many are left in that loader's current epoch."""
    forward_passes: Count | None = None
    """Calls of the first model with gradients on. Under DDP, only those through the wrapper."""
    backward_passes: Count | None = None
    other_weights: Count | None = None
    """A hash of two weights of models that ran and aren't trained, such as a target network.

    Under Keras, the number of calls of `set_weights`.
    """
    in_train_mode: _Names = ()
    """The models with dropout or batch norm that were in training mode at some backward pass."""
    in_eval_mode: _Names = ()
    """Those that were wholly in evaluation mode at every one."""
    memory: Count | None = None
    """Bytes of the host's memory that the process holds, without the files that it has mapped."""
    memory_left: Count | None = None
    """Bytes that the host, or the process's control group, can still give."""
    device_memory: Count | None = None
    """Bytes that its tensors take on its GPU. It is read at every fourth step."""
    device_memory_left: Count | None = None
    """The rest of that GPU's memory."""
    save_seconds: Finite = 0.0
    """Spent in saving checkpoints, since the last step."""
    load_seconds: Finite = 0.0
    weights_every: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    """The steps that the rank takes to read all weights and exchanged gradients, in rotation."""
    update_withheld: bool = False
    """`--skip-non-finite` kept this step from the weights."""
    unfinished: bool = False
    """The rank raised an exception in this step, which is there as far as it came."""
    lost_passes: Count = 0
    """Backward passes whose gradients were cleared before any optimizer had used them."""
    scaled_clip_norm: float | None = None
    """The norm or value to which gradients were clipped while they carried the loss scale."""
    copied_inputs: float | None = None
    """The share of positions at which a language model predicts its own input token."""
    repeating_workers: Count = 0
    """How many workers this step's loader has, if they all give the same batches."""
    generation_seconds: Finite = 0.0
    """Spent in generating tokens since the last step. They are part of the phase `forward`."""
    steps_left: Count | None = None
    """Until the learning rate's schedule ends, if that is known. Given at every 16th step."""
    non_finite_buffer: Name = ""
    """A buffer, such as a running mean, that has NaN as the step ends."""
    exchange: Name = ""
    """How the gradients were exchanged, if that is known and they were read as it ended.

    It is "all_reduce", "16_bits", "compressed", "local_sgd", or "none" under `no_sync`. With
    "partial", the step's backward passes reached different parameters.
    """
    rechecked: Count = 0
    """How many calls of layers `--recheck` has run again."""
    weights_mark: Count | None = None
    """In a job of Ray actors or roles, on rank 0: a hash that a copy of these weights has too."""
    copies: Annotated[tuple[CopyState, ...], Meta(max_length=MAX_COPIES)] = ()


NO_SIGNALS = Signals()
