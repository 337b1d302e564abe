"""A library without its dependency on the prebuilt shared protobuf.

libferry.so holds that protobuf's archives. Bazel's own toolchain links with
--no-as-needed, which would make it load the shared library as well.
"""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

# Upstream's protobuf has no such target, and so stays.
_SHARED = Label("@com_google_protobuf//:shared")

def _without_shared_protobuf_impl(ctx):
    inputs = ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
    kept = depset([each for each in inputs if each.owner != _SHARED], order = "topological")
    return [CcInfo(linking_context = cc_common.create_linking_context(linker_inputs = kept))]

without_shared_protobuf = rule(
    implementation = _without_shared_protobuf_impl,
    attrs = {"library": attr.label(providers = [CcInfo])},
    provides = [CcInfo],
)
