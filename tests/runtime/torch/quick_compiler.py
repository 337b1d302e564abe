"""A back end for torch.compile that partitions graphs as Inductor does, but makes no kernels."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config


class QuickCompiler:
    """`saved_bytes` has, for each graph that it has compiled, the size of what forward saves."""

    def __init__(self):
        self.saved_bytes = []

    def __call__(self, graph, inputs):
        def run(module, _):
            module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
            module.recompile()

            def boxed(arguments):
                return module(arguments)

            boxed._boxed_call = True
            return boxed

        return aot_autograd(fw_compiler=run, partition_fn=self._partition)(graph, inputs)

    def _partition(self, *arguments, **keywords):
        partition = config.custom_partitioner_fn or min_cut_rematerialization_partition
        forward, backward = partition(*arguments, **keywords)
        sizes = {}
        for node in forward.graph.output_node().args[0][keywords["num_fwd_outputs"] :]:
            saved = node.args[0] if str(node.target) == "ferry.save.default" else node
            if torch.is_tensor(value := saved.meta["val"]):
                size = value.untyped_storage().nbytes()
                sizes[value.untyped_storage()._cdata] = getattr(size, "node", size)
        self.saved_bytes.append(sum(getattr(size, "hint", size) for size in sizes.values()))
        return forward, backward
