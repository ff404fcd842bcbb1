"""Lets transformers' Trainer take a sharded model, with its checkpoints, on CPU ranks too."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from .parameters import gather_state, own_part, wrap
from .training import first_layout


def prepare_trainer() -> None:
    if "accelerate" in sys.modules:  # transformers imports it if it is there, and Trainer needs it
        _let_accelerate_use_cpu_ranks()
        _let_trainer_resume()
        _let_every_rank_save()
        _let_trainer_load_renamed_weights()


@functools.cache
def _let_accelerate_use_cpu_ranks() -> None:
    """Trainer's tensor parallelism works on CPU ranks, but accelerate checks for accelerators."""
    config: Any = getattr(sys.modules["accelerate"], "ParallelismConfig", None)
    if config is None:
        return
    validate = config._validate_accelerator

    def unless_on_cpus(self: Any, accelerator: Any) -> None:
        is_all_shared = 1 < self.tp_size == self.total_size == accelerator.num_processes
        if not (is_all_shared and accelerator.device.type == "cpu"):
            validate(self, accelerator)

    config._validate_accelerator = unless_on_cpus


@functools.cache
def _let_trainer_resume() -> None:
    """Trainer would save only rank 0's optimiser, and so refuses. This saves the whole state."""
    import transformers

    trainer: Any = transformers.Trainer
    create = trainer.__init__
    save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler

    @functools.wraps(create)
    def create_for_ours(
        self: Any, model: Any = None, args: Any = None, *rest: Any, **more: Any
    ) -> None:
        if not _is_ours(model):
            create(self, model, args, *rest, **more)
            return
        args = args or transformers.TrainingArguments("tmp_trainer")  # Trainer's own default
        with _replaced(args, "save_only_model", True):
            create(self, model, args, *rest, **more)
        once = functools.partial(_counted_once, self.accelerator, self.get_tp_size())
        self.gather_function = self.accelerator.gather_for_metrics = once

    def save_whole(self: Any, folder: str) -> None:
        if not _is_ours(self.model) or self.is_fsdp_enabled:
            save(self, folder)
            return
        state, keep = self.optimizer.state_dict(), self.args.should_save
        state["state"] = {i: gather_state(own, keep=keep) for i, own in state["state"].items()}
        with _replaced(self.optimizer, "state_dict", lambda: state):
            save(self, folder)

    def load_own_part(self: Any, folder: str | None) -> None:
        """Trainer's would read the whole state onto each rank's GPU."""
        path = Path(folder or "", "optimizer.pt")
        if not (folder and path.is_file() and _is_ours(self.model)) or self.is_fsdp_enabled:
            load(self, folder)
            return
        state = torch.load(path, "cpu", weights_only=True, mmap=True)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for index, moments in state["state"].items():
            for key in moments.keys() - {"step"}:
                moments[key] = _like(parameters[index], moments[key])
        self.optimizer.load_state_dict(state)
        schedule = torch.load(path.with_name("scheduler.pt"), weights_only=True)
        self.lr_scheduler.load_state_dict(schedule)

    trainer.__init__ = create_for_ours
    trainer._save_optimizer_and_scheduler = save_whole
    trainer._load_optimizer_and_scheduler = load_own_part


@functools.cache
def _let_every_rank_save() -> None:
    """In transformers 5.17 only the rank that writes calls `save_pretrained`, which needs all."""
    import transformers

    trainer: Any = transformers.Trainer
    save_model = trainer.save_model

    @functools.wraps(save_model)
    def with_every_rank(self: Any, output_dir: str | None = None, *rest: Any, **more: Any) -> None:
        save_model(self, output_dir, *rest, **more)
        knows_shards = hasattr(self, "is_distributed_loading_by_transformers")
        if knows_shards or self.args.should_save or self.is_fsdp_enabled:
            return
        if _is_ours(self.model) and hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)

    trainer.save_model = with_every_rank


@functools.cache
def _let_trainer_load_renamed_weights() -> None:
    """Trainer would skip those that `save_pretrained` renames or splits, such as the experts."""
    import transformers

    from .checkpoints import load_safetensors

    trainer: Any = transformers.Trainer
    resume, load_best = trainer._load_from_checkpoint, trainer._load_best_model

    def loads(self: Any, folder: str) -> bool:
        is_pretrained = isinstance(self.model, transformers.PreTrainedModel)
        if is_pretrained and _is_ours(self.model) and not self.is_fsdp_enabled:
            # Trainer also takes other formats, and checkpoints that lack some weights.
            with contextlib.suppress(FileNotFoundError, ValueError):
                load_safetensors(self.model, folder)
                return True
        return False

    def resume_all(self: Any, resume_from_checkpoint: str, *rest: Any, **more: Any) -> None:
        if not loads(self, resume_from_checkpoint):
            resume(self, resume_from_checkpoint, *rest, **more)

    def load_all_of_the_best(self: Any) -> None:
        if not loads(self, self.state.best_model_checkpoint):
            load_best(self)

    trainer._load_from_checkpoint, trainer._load_best_model = resume_all, load_all_of_the_best


def _counted_once(
    accelerator: Any, ranks: int, input_data: Any, use_gather_object: bool = False
) -> Any:
    """A group's `ranks` have evaluated the same batch, which accelerate would count for each."""
    gather, groups = accelerator.gather, accelerator.num_processes // ranks

    def of_first_ranks(every: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(every, 0, (groups, ranks, -1))[:, 0].flatten(0, 1).clone()

    def gather_once(batch: Any) -> Any:
        return tree_map_only(torch.Tensor, of_first_ranks, gather(batch))

    with _replaced(accelerator, "gather", gather_once):
        return type(accelerator).gather_for_metrics(accelerator, input_data)


def _is_ours(model: object) -> bool:
    return isinstance(model, nn.Module) and first_layout(model) is not None


def _like(parameter: torch.Tensor, whole: Any) -> Any:
    if not isinstance(parameter, DTensor) or getattr(whole, "shape", None) != parameter.shape:
        return whole
    part = torch.empty_like(parameter._local_tensor, dtype=whole.dtype)
    return wrap(part.copy_(own_part(whole, parameter)), parameter)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = dict(vars(owner))
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if name in before:
            vars(owner)[name] = before[name]
