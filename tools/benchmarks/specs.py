"""The names by which the PyTorch benchmark's command line selects variants."""

from __future__ import annotations

import dataclasses

HELP = """\
A variant is NAME[=VALUE][+OPTION...], such as `ferry=0.5+lossless+marks`.

  none               no hooks
  attach=S           ferry.attach, with the memory_limit that saves the share S of the activations.
                     The CPU reports no peak, so there the rest of them is the budget
  attach=ckpt        the same, saving what `recompute=all` saves in this run
  attach=fits        ferry.attach with its default limit, "auto"
  ferry=F            a budget of F times the distinct activations; a list such as
                     `ferry=0.75,0.5` gives several variants; `ferry` alone has no limit
  recompute=K        torch.utils.checkpoint on K layers, on `half` or on `all`
  selective=N        selective checkpointing, which keeps attention, convolutions, grouped matmuls
                     and every Nth other matmul
  rivals             short for `recompute=half,all recompute=all+cpu selective=1,2`
  compile=B          torch.compile on each layer, with an activation_memory_budget of B
  save_on_cpu        PyTorch's own offload, into pinned memory
  trl                TRL's OffloadActivations
  MODULE:CALLABLE=F  any peer, as for --peer

  +auto              with ferry: it may recompute what nobody marked
  +lossless          with ferry: it may compress
  +marks             with ferry: the norms and activation functions are marked with ferry.recompute
  +pinned=SIZE       with ferry or attach: the limit on pinned memory, such as 2GiB
  +compile           with attach: torch.compile on each layer
  +whole             with attach or compile: torch.compile on the whole backbone, as one graph
  +own_offload       with compile: PyTorch's own offloading of the matmuls' results (2.11 and later)
  +checkpoint        every layer is checkpointed, so only the layers' inputs are saved
  +offload           with ferry and +checkpoint: those inputs go to the host, whatever the budget
  +cpu               with recompute: the checkpointed layers' inputs wait in pinned memory
  +varying           the sequence length, or the number of images, changes at every step
  +graph             the step is captured in a CUDA graph, and so is its baseline
"""
_RIVALS = ["recompute=half,all", "recompute=all+cpu", "selective=1,2"]
_EAGER_RIVALS = {"none", "recompute", "selective", "save_on_cpu", "trl"}
_FERRY = {"ferry", "attach"}
_NAMES = _EAGER_RIVALS | _FERRY | {"compile"}
_COMMON_OPTIONS = {"checkpoint", "graph", "varying"}
_OWN_OPTIONS = {
    "ferry": {"auto", "lossless", "marks", "offload", "pinned"},
    "attach": {"pinned", "compile", "whole"},
    "compile": {"whole", "own_offload"},
    "recompute": {"cpu"},
}


@dataclasses.dataclass(frozen=True)
class Spec:
    """A variant, as named on the command line."""

    name: str
    value: str = ""
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "+".join([f"{self.name}={self.value}" if self.value else self.name, *self.options])

    @property
    def family(self) -> str:
        """What the points on one curve share."""
        return str(dataclasses.replace(self, value=""))

    @property
    def baseline(self) -> Spec:
        """The variant without hooks that does the same work."""
        return Spec("none", options=tuple(o for o in self.options if o in ("graph", "varying")))

    @property
    def checkpointing(self) -> Spec:
        """The variant that does the same work with every layer checkpointed."""
        return Spec("recompute", "all", self.baseline.options)

    @property
    def is_ferry(self) -> bool:
        return self.name in _FERRY

    @property
    def is_compiled(self) -> bool:
        return self.name == "compile" or bool({"compile", "whole"} & set(self.options))

    def is_rival_of(self, other: Spec) -> bool:
        """Eager rows have eager rivals, and compiled ones have compiled rivals too."""
        is_peer = self.name in _EAGER_RIVALS or (self.name == "compile" and other.is_compiled)
        return is_peer and self.baseline == other.baseline

    @property
    def recomputes_automatically(self) -> bool:
        return self.name == "attach" or "auto" in self.options

    @property
    def pinned_limit(self) -> str | None:
        sizes = (o.removeprefix("pinned=") for o in self.options if o.startswith("pinned="))
        return next(sizes, None)


def _check_options(name: str, options: list[str]) -> None:
    for option in options:
        key, equals, value = option.partition("=")
        if key not in _COMMON_OPTIONS | _OWN_OPTIONS.get(name, set()):
            raise ValueError(f'"{name}" has no option "{key}"')
        if key == "pinned" and not value:
            raise ValueError("+pinned takes a size, as in +pinned=2GiB")
        if key != "pinned" and equals:
            raise ValueError(f"+{key} takes no value")
    if "graph" in options and "varying" in options:
        raise ValueError("a CUDA graph has one length; leave out +graph or +varying")
    if "offload" in options and "checkpoint" not in options:
        raise ValueError("+offload moves the inputs of checkpointed layers; add +checkpoint")


def _check_value(name: str, value: str) -> None:
    if name == "recompute":
        if not (value.isdigit() or value in ("half", "all")):
            raise ValueError(f'recompute takes a number of layers, "half" or "all", not "{value}"')
    elif name == "selective":
        if not (value.isdigit() and int(value) > 0):
            raise ValueError(f'selective takes a positive whole number, not "{value}"')
    elif name == "attach":
        is_share = value.replace(".", "", 1).isdigit() and float(value) <= 1
        if not (is_share or value in ("ckpt", "fits")):
            raise ValueError(f'attach takes a share from 0 to 1, "ckpt" or "fits", not "{value}"')
    elif value and name in ("none", "save_on_cpu", "trl"):
        raise ValueError(f'"{name}" takes no value')
    elif value and not 0 <= float(value) < float("inf"):
        raise ValueError(f"{value} is not a share of the activations")


def parse(text: str) -> list[Spec]:
    head, *options = text.split("+")
    if head == "rivals":
        return [spec for rival in _RIVALS for spec in parse("+".join([rival, *options]))]
    name, _, values = head.partition("=")
    if name not in _NAMES and ":" not in name:
        raise ValueError(f'there is no variant "{name}"')
    _check_options(name, options)
    for value in values.split(","):
        _check_value(name, value)
    return [Spec(name, value, tuple(sorted(options))) for value in values.split(",")]


def in_groups(specs: list[Spec], size: int) -> list[list[Spec]]:
    """Orders variants into the groups that take turns.

    Rivals come first, because Ferry's rows refer to them. Each `attach` is alone with its
    baseline and its rival, because its limit would count what other runtimes hold.
    """
    needed = [spec.checkpointing for spec in specs if spec.value == "ckpt"]
    ordered = sorted(dict.fromkeys([*specs, *needed]), key=lambda spec: spec.is_ferry)
    together = [spec for spec in ordered if spec.name != "attach"]
    groups = [together[start : start + size] for start in range(0, len(together), size)]
    return groups + [[spec] for spec in ordered if spec.name == "attach"]
