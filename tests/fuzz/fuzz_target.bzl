"""Declares a fuzz target. See docs/fuzzing.md."""

load("//third_party:rules.bzl", "ferry_cc_binary", "ferry_cc_library", "ferry_cc_test")

def ferry_fuzz_target(name, srcs, deps):
    """Compiles srcs once, and links the test `name` and the libFuzzer program `name`er."""
    ferry_cc_library(name = name + "_target", srcs = srcs, deps = deps, alwayslink = True)
    ferry_cc_test(name = name, deps = [name + "_target", ":driver"])
    ferry_cc_binary(
        name = name + "er",
        deps = [name + "_target"],
        linkopts = ["-fsanitize=fuzzer"],
        # It needs --config=fuzz.
        tags = ["manual"],
    )
