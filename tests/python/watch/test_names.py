"""A module's ops get the path that named_modules() gives it when the watch begins."""

import collections
import gc
import weakref

import pytest
import torch
from torch import nn

import halfwatch

X = torch.ones(2, 4)


def scopes(model, call=None):
    return [op.scope for op in halfwatch.run(call or (lambda: model(X)), model)[1].ops]


class Renaming(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        for path, module in super().named_modules(memo, prefix, remove_duplicate):
            yield path + ("" if module is self else "_renamed"), module


def shared():
    tanh = nn.Tanh()
    return nn.Sequential(nn.Sequential(nn.Sigmoid(), tanh), tanh)


def reordered():
    model = shared()
    model._modules = collections.OrderedDict(model._modules)
    model._modules.move_to_end("0")
    return model


def with_a_gap_and_a_cycle():
    model = nn.ModuleDict({"größe": nn.Tanh(), "gap": None, "inner": nn.ModuleDict()})
    model["inner"].update({"outer": model, "last": nn.Sigmoid()})
    return model


def with_an_ordered_cycle():
    model = with_a_gap_and_a_cycle()
    model["inner"]._modules = collections.OrderedDict(model["inner"]._modules)
    model["after"] = nn.Tanh()
    return model


def with_its_own_listing():
    return nn.Sequential(nn.Sigmoid(), Renaming(nn.Tanh()))


def many():
    return nn.Sequential(*(nn.Sequential(nn.Tanh(), nn.Sigmoid()) for _ in range(2000)))


@pytest.mark.parametrize(
    "make",
    [shared, reordered, with_a_gap_and_a_cycle, with_an_ordered_cycle, with_its_own_listing, many],
)
def test_paths_are_those_of_named_modules(make):
    model = make()
    leaves = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Tanh | nn.Sigmoid)
    }
    assert scopes(model, lambda: [module(X) for module in leaves.values()]) == list(leaves)


def test_a_model_may_change_between_watches_and_die():
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    assert scopes(model) == ["0", "1"]
    model[0] = nn.Sequential(model[1], nn.Tanh())
    assert scopes(model) == ["0.0", "0.1", "0.0"]
    part = weakref.ref(model[1])
    del model
    gc.collect()
    assert part() is None


def test_an_exception_leaves_the_module():
    model = nn.Sequential(nn.Linear(3, 3))

    def call():
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(X)
        return X.tanh()

    assert scopes(model, call) == [""]
