"""Runs a program, with Ferry or in plain PyTorch, and notes all that a user would see."""

import contextlib
import copy
import io
import random

import torch
from helpers import current_stream, new_stream, on_stream, pinned, synchronize

import ferry
from mixed import interrupts
from mixed.model import Model, PlannedError, Setting, fail, share
from mixed.program import WIDTH
from mixed.source import PlainBatches, Source


def _optimizer(name, parameters):
    options = {"fused": True} if name.endswith("fused") else {"foreach": name.endswith("foreach")}
    if name.startswith("sgd"):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.5, weight_decay=0.01, **options)
    return torch.optim.AdamW(parameters, lr=0.01, **options)


def _padded_bytes(tensors):
    return sum(-(-tensor.nbytes // 256) * 256 for tensor in tensors)


def _memory_limit(program, device):
    if program.memory_limit == "auto":
        return "auto"
    tight = program.memory_limit == "tight"
    if device.type == "cpu":
        return str(program.rows * (2 << 10) if tight else 1 << 30)
    # A GPU's libraries take workspaces, so no limit there is both tight and safe.
    room = (1 << 20) + program.rows * (16 << 10) if tight and device.type == "sim" else 1 << 30
    return str(torch.get_device_module(device).memory_allocated() + room)


class Wrapper(torch.nn.Module):
    """Calls a model or a copy of it, for `ferry.attach` to hook along with its blocks."""

    def __init__(self, device, blocks):
        super().__init__()
        self.anchor = torch.nn.Parameter(torch.zeros(1).to(device))
        self.blocks = blocks

    def forward(self, model, inputs):
        return model(inputs)


class Trainer:
    """Each public method but `run` is a kind of action.

    Nothing waits for the device unless a user's program would, since a wait hides races.

    Attributes:
        seen: Tensors by name, which both runs must agree on.
        interrupted: The places where a KeyboardInterrupt was raised.
    """

    def __init__(self, program, device, with_ferry, least_limit=None):
        self.program, self.device = program, device
        self.seen, self.interrupted, self.doing = {}, [], "start"
        config = {"saved_tensors": program.saved_tensors or {}, "transfer": program.transfer}
        if program.memory_limit:
            config["device"] = {"memory_limit": least_limit or _memory_limit(program, device)}
        self.setting = Setting(program, device, with_ferry)
        self.streams = [current_stream(device), new_stream(device)]
        torch.manual_seed(program.seed)
        self.probe = torch.randn(program.rows, WIDTH).to(device)
        self.model = Model(program, self.setting)

        self.wrapper = Wrapper(device, self.model.blocks)
        self.attachment = self.rt = None
        if with_ferry and program.attached:
            self.attachment = ferry.attach(self.wrapper, memory_limit=None, config=config)
            self.rt = self.attachment.runtime
        elif with_ferry:
            self.rt = ferry.Runtime(config, device)
        self.setting.runtime = self.rt
        self.streamer = None
        if self.rt and program.slots:
            self._stream_weights()
        else:
            self.model.to(device)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = _optimizer(program.optimizer, self.trained)
        if self.rt and program.offloads_optimizer:
            passes = int(program.updates_in_backward)
            self.rt.offload_optimizer(self.optimizer, update_in_backward=passes)

        self.source = Source(program, device)
        if self.rt and program.ahead is not None:
            self.batches = self.rt.batches(self.source, program.ahead)
        else:
            self.batches = PlainBatches(self.source, device)
        self.epoch = None
        self.readback = None
        if self.rt and program.lag is not None:
            self.readback = self.rt.readback(program.lag)
        self.twins, self.kept = [], []

    def run(self):
        stream = self.streams[0]
        for index, action in enumerate(self.program.actions):
            self.doing = f"action {index} ({action.kind} {action.how})"
            self.rng = random.Random(action.seed)
            self.streams[action.stream].wait_stream(stream)
            stream = self.streams[action.stream]
            with on_stream(self.device, stream):
                self.setting.maybe_delay()
                getattr(self, action.kind)(action.how)
        self.doing = "the end"
        if self.attachment:
            self.attachment.close()
        self.streams[0].wait_stream(stream)
        if self.readback:
            self._note_results(self.readback.flush())
        if self.streamer:
            self.streamer.close()
        self._note_all("state", self.model.state_dict())
        for index, twin in enumerate(self.twins):
            self._note(f"copy {index}", self._predict(twin))
        synchronize(self.device)

    def _note(self, name, tensor):
        self.seen[f"{self.doing}: {name}"] = tensor.detach().clone()

    def _note_all(self, name, tensors):
        for key, tensor in tensors.items():
            self._note(f"{name} {key}", tensor)

    def _upload(self, tensor):
        """Starts a late copy of what may be one of Ferry's CPU tensors."""
        self.setting.maybe_delay()
        return tensor.to(self.device, non_blocking=True, copy=True)

    def _note_results(self, results):
        for tag, values in results:
            for name, tensor in values.items():
                self.seen[name] = self._upload(tensor) if tag % 2 else tensor.clone()

    def _log(self, values):
        values = {f"{self.doing}: {name}": tensor.detach() for name, tensor in values.items()}
        if self.readback:
            self._note_results(self.readback.step(values))
        else:
            self.seen.update({name: tensor.clone() for name, tensor in values.items()})

    def _stream_weights(self):
        blocks = self.model.blocks
        largest = max(_padded_bytes(block.parameters()) for block in blocks)
        tied = sum("tied" in block.spec.layers for block in blocks) > 1
        budget = self.program.slots * largest + tied * 4 * WIDTH**2
        self.streamer = self.rt.stream_weights(blocks, budget, model=self.model)
        if self.program.compresses_weights:
            self.streamer.compress()

    def _next_batch(self, name):
        if self.epoch is None:
            self.new_epoch()
        if (batch := next(self.epoch, None)) is None:
            self.new_epoch()
            batch = next(self.epoch)
        target, number = batch["rest"]
        self._note(name, torch.tensor([number, len(self.batches), type(target) is torch.Tensor]))
        return batch["inputs"], target.as_subclass(torch.Tensor)

    def _autocast(self):
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.program.autocast)

    def _loss(self, inputs, target, model=None):
        model = model or self.model
        saving = self.rt and self.program.saved_tensors and not self.attachment
        with self.rt.saved_tensors() if saving else contextlib.nullcontext(), self._autocast():
            return (self.wrapper(model, inputs).float() - target).square().mean()

    def _passes(self):
        self._loss(self.probe, self.probe).backward()

    def _predict(self, model, mode=torch.no_grad):
        model.eval()
        with mode(), self._autocast():
            outputs = model(self.probe)
        model.train()
        return outputs

    def _step(self):
        if self.streamer and self.program.streamer_steps:
            self.streamer.step(self.optimizer)
        else:
            self.optimizer.step()

    def _zero_grad(self, model=None):
        for parameter in (model or self.model).parameters():
            if type(parameter.grad) is torch.Tensor:
                share(parameter.grad, current_stream(self.device))
            parameter.grad = None

    def _recover(self):
        """What any program with a side stream must do after an exception."""
        current_stream(self.device).wait_stream(self.setting.side)
        self.setting.side.wait_stream(current_stream(self.device))
        self._zero_grad()

    def _checkpoint(self):
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        return weights, copy.deepcopy(self.optimizer.state_dict())

    def _resume(self, weights, optimizer_state):
        # Other streams have used the state that is replaced.
        self.kept.append([list(state.values()) for state in self.optimizer.state.values()])
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(copy.deepcopy(optimizer_state))

    def _random_weights(self):
        generator = torch.Generator().manual_seed(self.rng.getrandbits(30))
        return {
            name: torch.randn(parameter.shape, generator=generator) / 6
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
        }

    def train(self, how):
        losses = [self._loss(*self._next_batch("batch"))]
        if how == "penalty":
            # It uses weights outside their blocks' calls.
            losses[0] += sum(p.square().mean() for p in self.rng.choices(self.trained, k=3))
        if how == "retain":
            losses[0].backward(retain_graph=True)
        if how == "accumulate":
            losses.pop().backward()
        if how in ("accumulate", "interleave"):
            losses.append(self._loss(*self._next_batch("second batch")))
        for loss in losses:
            loss.backward()
        if how == "clip":
            torch.nn.utils.clip_grad_norm_(self.trained, 0.1, foreach=False)
        logged = (
            self.trained if self.program.updates_in_backward else [p.grad for p in self.trained]
        )
        gradients = torch.cat([tensor.detach().to(self.device).flatten() for tensor in logged])
        self._log({"loss": loss, "gradients": gradients})
        gradients.zero_()  # A readback is of the values at the call.
        self._step()
        self._zero_grad()

    def evaluate(self, how):
        if how == "dropped_graph":
            self._note("loss", self._loss(self.probe, self.probe))
        else:
            mode = torch.no_grad if how == "no_grad" else torch.inference_mode
            self._note("outputs", self._predict(self.model, mode))

    def fail(self, how):
        block = self.rng.choice(self.model.blocks)
        if how == "forward":
            hook = self.rng.choice(block.layers).register_forward_hook(fail)
        elif how == "activation_gradient":

            def fail_later(layer, inputs, output):
                if output.requires_grad:
                    output.register_hook(fail)

            hook = self.rng.choice(block.layers).register_forward_hook(fail_later)
        else:
            hook = self.rng.choice([p for p in block.parameters() if p.requires_grad])
            hook = hook.register_hook(fail)
        with hook:
            try:
                self._passes()
            except PlannedError:
                pass
            else:
                raise AssertionError("the exception was lost")
        self._recover()

    def _interrupt(self, function, undo):
        """Runs `function` once to count its moments, and again up to one of them."""
        if self.rt:
            moments, _ = interrupts.run(function)
            undo()
            _, place = interrupts.run(function, self.rng.randrange(moments + 1))
            self.interrupted += [place] if place else []
        undo()

    def interrupt(self, how):
        """Plain PyTorch has other moments, so both runs go back to a state that they share."""
        if how == "batch":
            self.new_epoch()
            self._interrupt(lambda: list(self.epoch), self._restart_epoch)
        elif how == "state_dict":
            self._interrupt(self.model.state_dict, lambda: None)
        elif how == "step":
            saved = self._checkpoint()
            self._passes()
            self._interrupt(self._step, lambda: self._resume(*saved))
            self._zero_grad()
        else:
            buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            seed = self.rng.getrandbits(30)

            def undo():
                self._recover()
                torch.manual_seed(seed)
                for buffer, before in buffers:
                    buffer.copy_(before)

            self._interrupt(self._passes, undo)

    def state_dict(self, how):
        state = self.model.state_dict()
        if how == "later":
            self.evaluate("no_grad")
        elif how == "upload":
            state = {name: self._upload(tensor) for name, tensor in state.items()}
        elif how == "save":
            file = io.BytesIO()
            torch.save(state, file)
            file.seek(0)
            state = torch.load(file, map_location="cpu")
        self._note_all("state", state)

    def load(self, how):
        if how == "resume":
            self._resume(*self._checkpoint())
            return
        weights = self._random_weights()
        if how == "device":
            weights = {name: self._upload(tensor) for name, tensor in weights.items()}
        elif how == "pinned":
            weights = {name: pinned(tensor, self.device) for name, tensor in weights.items()}
        self.model.load_state_dict(weights, strict=False)

    @torch.no_grad()
    def change(self, how):
        """Each change rounds once, and so gives the same bits on the CPU as on a GPU."""
        parameters = list(self.model.parameters())
        self._note("before", self._predict(self.model))
        if how == "mul_":
            for parameter in parameters:
                parameter.mul_(0.75)
        elif how == "data":
            for parameter in parameters:
                parameter.data += 2**-6
        elif how == "foreach":
            torch._foreach_mul_(parameters, 1.25)
        elif how == "one":
            self.rng.choice(parameters).data[0].fill_(0.5)
        elif how == "assign":
            for parameter in self.rng.choices(parameters, k=3):
                for stream in (*self.streams, self.setting.side):
                    share(parameter, stream)
                parameter.data = parameter * 0.5
        else:
            average, backup = self._random_weights(), [p.detach().clone() for p in parameters]
            for name, parameter in self.model.named_parameters():
                parameter.data.copy_(average[name])
            self._note("swapped", self._predict(self.model))
            for parameter, before in zip(parameters, backup, strict=True):
                parameter.data.copy_(before)

    def copy(self, how):
        twin = copy.deepcopy(self.model)
        if how == "pin" and self.rt:
            # The second model must not be given memory that the upload has yet to read.
            self.rt.move(twin, "pinned")
            other = copy.deepcopy(twin).cpu()
            torch._foreach_zero_([parameter.data for parameter in other.parameters()])
            self.setting.maybe_delay()
            twin.to(self.device, non_blocking=True)
            self.rt.pin(other)
        elif how == "download" and self.rt:
            twin.to(self.device)
            self.setting.maybe_delay()
            twin.to("cpu", non_blocking=True)
            self.rt.move(twin, "device", non_blocking=True)
        self.twins.append(twin.to(self.device))
        if how == "train":
            self._loss(self.probe, self.probe, twin).backward()
            self._note("gradient", twin.stem.weight.grad)
            self._zero_grad(twin)
        self._note("outputs", self._predict(twin))

    def capture(self, how):
        """Replays the passes of a copy as a CUDA graph. Other devices run them anew."""
        twin, inputs = copy.deepcopy(self.model).to(self.device), self.probe.clone()

        def passes():
            self._zero_grad(twin)
            self._loss(inputs, self.probe, twin).backward()

        for _ in range(self.rng.randint(1, 4)):
            passes()
        replay = passes
        if self.device.type == "cuda":
            self._zero_grad(twin)
            self.kept.append(graph := torch.cuda.CUDAGraph())
            with torch.cuda.graph(graph):
                passes()
            # No replay waits for PyTorch to reset the random offset on the capture's stream.
            synchronize(self.device)
            replay = graph.replay
        for index in range(2):
            inputs.mul_(-0.5)
            replay()
            self._note(f"gradient {index}", twin.stem.weight.grad)
        self.kept += [twin, inputs]

    def to_host(self, how):
        for index in range(3):
            values = self.probe + index
            future = self.rt.to_host(values) if self.rt else None
            host = None if future else values.to("cpu", copy=True)
            values.zero_()
            host = future.wait() if future else host
            self._note(index, self._upload(host) if how == "upload" else host)
            del host, future

    def relocate(self, how):
        if how == "to":
            self.model.to(self.device)
        elif self.streamer:
            self.streamer.close()
            self._stream_weights()
        elif self.rt:
            for space in (self.rng.choice(["pinned", "pageable"]), "device"):
                self.rt.move(self.model, space, non_blocking=how == "non_blocking")

    def _restart_epoch(self):
        self.epoch = iter(self.batches)

    def new_epoch(self, how=""):
        self.source.epoch += 1
        self._restart_epoch()
