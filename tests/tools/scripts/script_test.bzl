"""Runs a unittest file with the pinned Python, so that the machine needs none."""

def script_test(name, data = [], size = "small", **kwargs):
    """Runs <name>.py, which can import the modules of //tools/scripts."""
    native.sh_test(
        name = name,
        srcs = ["@ferry_python//:python"],
        args = ["-B", "$(rootpath %s.py)" % name],
        data = data + [name + ".py", "//tools/scripts:python_scripts"],
        env = {"PYTHONPATH": "tools/scripts"},
        size = size,
        tags = ["script"] + kwargs.pop("tags", []),
        **kwargs
    )
