"""A vLLM worker extension under which the CPU build treats its weights as a GPU server does."""

from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

dispatch_gemm = utils.dispatch_cpu_unquantized_gemm
set_up_experts = UnquantizedFusedMoEMethod.process_weights_after_loading


def keep_the_parameter(layer, remove_weight):
    """The CPU build empties a linear layer's parameter, which hides it from /weight_checker."""
    dispatch_gemm(layer, remove_weight=False)


def repack_at_each_load(method, layer):
    """The CPU build repacks experts only at its start, so its logits are wrong after a reload."""
    method.moe_kernel = None
    set_up_experts(method, layer)


utils.dispatch_cpu_unquantized_gemm = keep_the_parameter
UnquantizedFusedMoEMethod.process_weights_after_loading = repack_at_each_load


class Extension:
    """vLLM imports this module in each worker to find this class."""
