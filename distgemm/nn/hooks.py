"""Where the layers join torch, for the whole process."""

from torch.nn.modules import module
from torch.optim import optimizer

from ..autograd import workarounds
from . import graph, parameters, replicas, styles, training


def install() -> None:
    optimizer.register_optimizer_step_pre_hook(training.before_step)
    optimizer.register_optimizer_step_post_hook(training.after_step)
    module.register_module_module_registration_hook(training.on_registration)
    module.register_module_module_registration_hook(replicas.note_model)
    module.register_module_parameter_registration_hook(training.refuse_reparametrising)
    workarounds.share_overflows()
    workarounds.show_roots(graph.backward_pass)
    workarounds.count_tokens_in_styles(styles.counted, styles.gathered_lazily)
    workarounds.keep_parameters_in_ddp(training.first_layout)
    workarounds.save_packed_weights(parameters.pieces_of)
    workarounds.draw_shards_apart()
