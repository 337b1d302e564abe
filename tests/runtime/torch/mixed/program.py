"""What a seed stands for: a model, the features that are on, and what happens in which order."""

import dataclasses
import random

WIDTH = 32

# Those that ferry.recompute may mark come first.
PURE_LAYERS = ["norm", "gelu", "gate", "dropout", "attention"]
OTHER_LAYERS = ["linear", "frozen", "tied", "transposed", "batch_norm", "rrelu", "relu_", "views"]


@dataclasses.dataclass(frozen=True)
class Block:
    layers: tuple[str, ...]  # A name that ends in "*" is a recompute function.
    checkpoint: str | None  # "reentrant" or "non_reentrant"
    branch: str | None  # The stream of a second path through the block: "main" or "side".
    placement: str | None


@dataclasses.dataclass(frozen=True)
class Action:
    kind: str  # A method of Trainer.
    how: str
    stream: int  # Which of two streams is current.
    seed: int


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    blocks: tuple[Block, ...]
    rows: int
    autocast: bool
    optimizer: str
    backward_threads: bool
    delays: float  # The chance that a stream is held back at each place where it can be.
    saved_tensors: dict | None
    transfer: dict
    slots: int | None  # None: the weights are not streamed.
    streamer_steps: bool
    source: str
    ahead: int | None  # None: no rt.batches.
    lag: int | None  # None: no readback.
    actions: tuple[Action, ...]
    memory_limit: str | None = None
    attached: bool = False  # By ferry.attach, in place of rt.saved_tensors.
    offloads_optimizer: bool = False
    updates_in_backward: bool = False
    compresses_weights: bool = False


# For each kind of action, its weight and its variants.
ACTIONS = {
    "train": (8, ["plain", "plain", "accumulate", "interleave", "retain", "clip", "penalty"]),
    "evaluate": (2, ["no_grad", "inference", "dropped_graph"]),
    "fail": (2, ["forward", "activation_gradient", "weight_gradient"]),
    "interrupt": (3, ["passes", "passes", "step", "batch", "state_dict"]),
    "state_dict": (3, ["clone", "upload", "save", "later"]),
    "load": (2, ["host", "device", "pinned", "resume"]),
    "change": (3, ["mul_", "data", "foreach", "one", "swap", "assign"]),
    "copy": (2, ["evaluate", "train", "pin", "download"]),
    "to_host": (1, ["clone", "upload"]),
    "relocate": (1, ["blocking", "non_blocking", "to"]),
    "new_epoch": (1, [""]),
}


def _maybe(rng, chance, choices):
    return rng.choice(choices) if rng.random() < chance else None


def _block(rng, checkpoints, recomputes, streams):
    checkpoint = _maybe(rng, 0.6 * checkpoints, ["reentrant", "non_reentrant"])
    layers = ["linear", *rng.choices(PURE_LAYERS + OTHER_LAYERS, k=rng.randint(1, 3))]
    rng.shuffle(layers)
    if checkpoint == "non_reentrant":
        # PyTorch may end the second forward pass before the noise is drawn.
        layers = [name for name in layers if name != "rrelu"]
    marked = [n + "*" * (recomputes and n in PURE_LAYERS and rng.random() < 0.8) for n in layers]
    # PyTorch's checkpoints do not order what they recompute across streams.
    branch = _maybe(rng, 0.6, ["side" if streams and not checkpoint else "main"])
    return Block(tuple(marked), checkpoint, branch, _maybe(rng, 0.1, ["offload", "exclude"]))


def _actions(rng, streams):
    weights = [weight for weight, _ in ACTIONS.values()]
    kinds = []
    for kind in rng.choices(list(ACTIONS), weights, k=rng.randint(4, 8)):
        kinds.append(kind)
        if kind in ("fail", "interrupt") and rng.random() < 0.6:
            kinds.append("state_dict")
    switches = streams and rng.random() < 0.5
    return tuple(
        Action(kind, rng.choice(ACTIONS[kind][1]), rng.randint(0, switches), rng.getrandbits(30))
        for kind in [*kinds, "train"]
    )


def _with_compiled_layer(program):
    """Its tensors are large enough to move inside the graph. Ctrl-C would land in the compiler."""
    first, *others = program.blocks
    first = dataclasses.replace(first, layers=(*first.layers, "compiled"))
    actions = tuple(action for action in program.actions if action.kind != "interrupt")
    limit = "fits" if program.memory_limit == "tight" else program.memory_limit
    return dataclasses.replace(
        program, blocks=(first, *others), actions=actions, rows=96, memory_limit=limit
    )


def _with_unmanaged_passes(program):
    """Those come after some managed ones, under a limit alone, with no scope and no marks."""
    blocks = [
        dataclasses.replace(b, layers=tuple(name.rstrip("*") for name in b.layers), placement=None)
        for b in program.blocks
    ]
    return dataclasses.replace(
        program,
        blocks=tuple(blocks),
        saved_tensors={"recompute": "AUTO", "device_budget": "unlimited"},
        memory_limit="fits",
        attached=True,
        actions=(Action("train", "plain", 0, program.seed),) * 5 + program.actions,
    )


def _with_updates_in_backward(program):
    """Every backward pass must then be followed by a step, and give each weight one gradient."""
    blocks = [dataclasses.replace(block, checkpoint=None) for block in program.blocks]
    actions = [
        dataclasses.replace(action, how="plain") if action.kind == "train" else action
        for action in program.actions
        if action.kind not in ("fail", "interrupt")
    ]
    return dataclasses.replace(
        program, blocks=tuple(blocks), actions=(*actions, actions[-1]), updates_in_backward=True
    )


def generate(seed):
    program = _generate(seed)
    program = dataclasses.replace(program, offloads_optimizer=seed % 3 > 0)
    if seed % 5 == 2 and program.slots and program.memory_limit != "tight":
        blocks = [
            dataclasses.replace(b, layers=(*b.layers, "compressible")) for b in program.blocks
        ]
        program = dataclasses.replace(program, blocks=tuple(blocks), compresses_weights=True)
    if seed % 10 == 4 and program.offloads_optimizer and program.memory_limit != "tight":
        blocks = [dataclasses.replace(b, layers=(*b.layers, "deep")) for b in program.blocks]
        program = dataclasses.replace(program, blocks=tuple(blocks))
    if seed % 6 == 1 and program.slots is None:
        program = _with_updates_in_backward(program)
    if seed % 4 == 1:
        *earlier, last = program.actions
        capture = Action("capture", "", last.stream, seed)
        program = dataclasses.replace(program, actions=(*earlier, capture, last))
    if seed % 32 in (7, 15):
        program = _with_unmanaged_passes(program)
    # Compiling takes as long as ten other programs.
    return _with_compiled_layer(program) if seed % 16 == 15 else program


def _generate(seed):
    rng = random.Random(seed)
    checkpoints, recomputes, streams = (rng.random() < chance for chance in (0.3, 0.6, 0.5))
    saved_tensors = {
        "device_budget": rng.choice(["0", "0", "8KiB", "32KiB", "128KiB", "1GiB", "unlimited"]),
        "compression": rng.choice(["OFF", "LOSSLESS"]),
        "min_size": rng.choice(["0", "0", "1KiB"]),
    }
    program = Program(
        seed=seed,
        blocks=tuple(
            _block(rng, checkpoints, recomputes, streams) for _ in range(rng.randint(2, 4))
        ),
        rows=rng.choice([4, 16, 16, 96]),
        autocast=rng.random() < 0.3,
        optimizer=rng.choice(["sgd", "sgd_foreach", "adamw", "adamw_foreach", "adamw_fused"]),
        backward_threads=rng.random() < 0.6,
        delays=rng.choice([0, 0.2, 0.2, 0.6]),
        saved_tensors=_maybe(rng, 0.7, [saved_tensors]),
        transfer=rng.choice([{}, {"express_limit": "256"}]),
        slots=_maybe(rng, 0.6, [1, 2, 2, 3]),
        streamer_steps=rng.random() < 0.5,
        source=rng.choice(["pageable", "pinned", "reused_pageable", "reused_pinned", "downloaded"]),
        ahead=_maybe(rng, 0.7, [0, 1, 1, 3]),
        lag=_maybe(rng, 0.6, [0, 1, 3]),
        actions=_actions(rng, streams),
    )
    # Few programs are large enough to compress, and automatic plans would not compress those.
    compresses = program.rows == 96 and saved_tensors["compression"] == "LOSSLESS"
    if program.saved_tensors is None or compresses or rng.random() < 0.35:
        return program
    # The limit leaves the saved tensors from nothing to plenty, beside what has to stay.
    limit = _maybe(rng, 0.4, ["auto", "fits", "tight"])
    budget = "unlimited" if limit and rng.random() < 0.7 else saved_tensors["device_budget"]
    # Plans come after a few steps of one kind.
    steady = (Action("train", "plain", 0, seed),) * rng.choice([0, 0, 5])
    return dataclasses.replace(
        program,
        saved_tensors=saved_tensors | {"recompute": "AUTO", "device_budget": budget},
        memory_limit=limit,
        attached=rng.random() < 0.5,
        actions=steady + program.actions,
    )


def _without_each(items):
    return [items[:i] + items[i + 1 :] for i in range(len(items))]


def simpler(program):
    """Yields the programs that lack one thing that `program` has."""
    replace = dataclasses.replace
    for actions in _without_each(program.actions):
        yield replace(program, actions=actions)
    switches = ("autocast", "attached", "offloads_optimizer", "compresses_weights")
    for name in ("saved_tensors", "slots", "ahead", "lag", "memory_limit", *switches):
        off = False if name in switches else None
        if getattr(program, name) is not off:
            yield replace(program, **{name: off})
    if any(action.stream for action in program.actions):
        yield replace(program, actions=tuple(replace(a, stream=0) for a in program.actions))
    for blocks in filter(None, _without_each(program.blocks)):
        yield replace(program, blocks=blocks)
    for i, block in enumerate(program.blocks):
        options = [{"layers": layers} for layers in _without_each(block.layers)]
        options = [option for option in options if "linear" in option["layers"]]
        options += [{n: None} for n in ("checkpoint", "branch", "placement") if getattr(block, n)]
        for option in options:
            blocks = (*program.blocks[:i], replace(block, **option), *program.blocks[i + 1 :])
            yield replace(program, blocks=blocks)
