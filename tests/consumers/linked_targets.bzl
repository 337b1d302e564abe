"""Lists the targets whose code a library brings into a link."""

def _linked_targets_impl(ctx):
    inputs = ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
    out = ctx.actions.declare_file(ctx.label.name + ".txt")
    ctx.actions.write(out, "".join([str(item.owner).lstrip("@") + "\n" for item in inputs]))
    return [DefaultInfo(files = depset([out]), runfiles = ctx.runfiles([out]))]

linked_targets = rule(
    implementation = _linked_targets_impl,
    attrs = {"library": attr.label(providers = [CcInfo])},
)
