"""The linearised model written a second time, from TransformerLens's hooks and autograd alone."""

import warnings
from collections import defaultdict

import torch

_INPUT_HOOKS = {"residual": "hook_in", "normalised": "hook_normalized", "gained": "hook_out"}


class Frozen:
    """A bridge with its patterns, norm scales and gates frozen on one batch.

    `run` takes edits and returns values under the keys "embedding", "logits", and `(name, layer)` for the
    names "stream", "pattern", "units" and "error". Every tensor has the batch first.
    """

    def __init__(self, bridge, ids, *, mask=None, weights=None, reads=None, for_shares=False):
        self.bridge, self.ids, self.weights, self.reads = bridge, torch.tensor(ids), weights, reads
        self.options = {} if mask is None else {"attention_mask": torch.tensor(mask)}
        self.for_shares = for_shares
        self.layers = range(len(bridge.blocks))
        with torch.no_grad():
            _, cache = bridge.run_with_cache(self.ids, **self.options)
        self.fixed = {name: value.clone() for name, value in cache.items()}
        self.clean = {key: value.detach() for key, value in self.run().items()}

    def run(self, edits=None, *, hold_units=False):
        "With `hold_units`, each unit writes its clean value, and its would-be value is returned."
        seen, edits = {}, edits or {}

        def visit(key, value):
            seen[key] = value
            value = self.clean[key] if hold_units and key[0] == "units" else value
            return edits[key](value) if key in edits else value

        hooks = defaultdict(list)
        hooks["blocks.0.hook_in"].append(lambda x: visit("embedding", x.detach().requires_grad_()))
        hooks["unembed.hook_out"].append(lambda x: visit("logits", x - x.mean(-1, keepdim=True)))
        for name, value in self.fixed.items():
            if name.endswith("hook_scale") and ".attn." not in name:
                hooks[name].append(lambda _, value=value: value.clone())
        for layer in self.layers:
            self._attention(layer, hooks, visit)
            (self._neurons if self.weights is None else self._features)(layer, hooks, visit)
        flat = [(name, lambda x, hook, f=f: f(x)) for name, functions in hooks.items() for f in functions]
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            self.bridge.run_with_hooks(self.ids, fwd_hooks=flat, **self.options)
        return seen

    def _attention(self, layer, hooks, visit):
        name = f"blocks.{layer}.attn.hook_pattern"
        hooks[name].append(lambda _: visit(("pattern", layer), self.fixed[name].clone().requires_grad_()))
        hooks[f"blocks.{layer}.hook_in"].append(lambda x: visit(("stream", layer), x))

    def _neurons(self, layer, hooks, visit):
        mlp, live = f"blocks.{layer}.mlp", {}
        factors = [name for name in (f"{mlp}.gate.hook_out", f"{mlp}.in.hook_out") if name in self.fixed]
        for name in factors:
            hooks[name].append(lambda x, name=name: live.setdefault(name, x))

        def linear(_):
            "A neuron is proportional to each factor, and the factors share it equally."
            ratio = sum(live[name] / self.fixed[name] for name in factors) / len(factors)
            return visit(("units", layer), self.fixed[f"{mlp}.out.hook_in"] * ratio)

        hooks[f"{mlp}.out.hook_in"].append(linear)

    def _features(self, layer, hooks, visit):
        block, w, live = f"blocks.{layer}", self.weights[layer], []
        source = f"{block}.ln2.{_INPUT_HOOKS[self.reads]}"
        output = next(n for n in (f"{block}.ln2_post.hook_out", f"{block}.mlp.hook_out") if n in self.fixed)
        active = self.fixed[source] @ w["W_enc"] + w["b_enc"] > w.get("threshold", 0)
        active[:, 0] = False

        def fired(x):
            "For shares, a feature is proportional to its input before any negative bias."
            if not self.for_shares:
                return (x @ w["W_enc"] + w["b_enc"]) * active
            now, clean = (v @ w["W_enc"] + w["b_enc"].relu() for v in (x, self.fixed[source]))
            return (self.fixed[source] @ w["W_enc"] + w["b_enc"]) * active * now / clean

        def written(x, edit):
            out = edit(fired(x)) @ w["W_dec"] + w["b_dec"]
            return out + x @ w["W_skip"].T if "W_skip" in w else out

        error = self.fixed[output] - written(self.fixed[source], lambda units: units)
        hooks[source].append(lambda x: live.append(x) or x.clone())
        hooks[output].append(
            lambda _: (
                written(live[0], lambda units: visit(("units", layer), units))
                + visit(("error", layer), error.clone().requires_grad_())
            )
        )

    def terms(self, seen, span, row=0):
        "The logit that chose each token of the span."
        at = torch.tensor(span)
        return seen["logits"][row, at - 1, self.ids[row, at]]

    def gradients(self, span, row=0, weights=1.0):
        "The target's gradient on every value of the clean run, for one row of the batch."
        seen = self.run()
        found = torch.autograd.grad((self.terms(seen, span, row) * weights).sum(), list(seen.values()))
        return {key: gradient[row] for key, gradient in zip(seen, found, strict=True)}

    def credits(self, span, row=0, weights=1.0):
        "Value times gradient, by position. A pattern's is (targets, sources), summed over heads."
        return {
            key: (self.clean[key][row] * gradient).sum(0 if key[0] == "pattern" else -1)
            for key, gradient in self.gradients(span, row, weights).items()
        }

    def token_credits(self, span, row=0):
        "What enters at each position: its outflow less its inflow."
        credits = self.credits(span, row)
        flow = sum(credits["pattern", layer] for layer in self.layers)
        return credits["logits"] + flow.sum(0) - flow.sum(1)


def scaled(factor, *at):
    "An edit that scales one part of the batch's first row."

    def edit(value):
        scale = torch.ones_like(value)
        scale[0][at] = factor
        return value * scale

    return edit
