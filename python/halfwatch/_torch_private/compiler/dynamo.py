"""While a thread is watched, torch.compile gives it instrumented copies of its compiled code."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame

from ... import _C
from ..dispatch import unwatched
from ..frames import FRAMES
from ..patch import Patch
from ..patches import inductor, ran_eagerly, reach_compiler

# Where dynamo can keep the copies apart, they do not count toward the program's recompile limit.
_INSTRUMENTED_REGION = 1 << 30


class _ProbedBackend:
    """Dynamo keeps compiled code by its back end, and so never takes a copy for the original."""

    __name__ = compiler_name = "inductor_with_probes"

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ProbedBackend) and bool(self.backend == other.backend)

    def __call__(self, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        try:
            with unwatched():
                return inductor().compile_graph(self.backend, graph, inputs)
        except _C.Error as error:
            warning = ran_eagerly(str(error).partition("\n")[0])

        def run(*args: Any) -> Any:
            _C.declare_warning(warning)
            return graph(*args)

        return run


class _Instrumented:
    """Dynamo's callback for a frame that it has no code for."""

    def __init__(self, callback: Any, backend: Any) -> None:
        converter = callback._torchdynamo_orig_backend._clone_with_backend(_ProbedBackend(backend))
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(
            converter, callback.hooks
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = torch._dynamo.config
        with config.patch(error_on_recompile=False, recompile_limit=2 * config.recompile_limit):
            # Guards note the dispatch keys, so the hook's must stay on.
            return _C.call_unheard(self._torchdynamo_orig_backend, args, kwargs)


def _backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _instrumented_of(callback: Any) -> _Instrumented | str | None:
    """Or else a warning, or None for a back end that runs its graphs eagerly anyway."""
    backend = _backend_of(callback)
    name = getattr(backend, "compiler_name", getattr(backend, "__name__", type(backend).__name__))
    function = getattr(backend, "compiler_fn", backend)
    if getattr(function, "__qualname__", "").startswith(("eager", "make_eager_backend")):
        return None
    try:
        if inductor().is_inductor(backend):
            return _Instrumented(callback, backend)
    except (_C.Error, AttributeError) as error:
        return ran_eagerly(error)
    return ran_eagerly(f"probes cannot attach to the back end {name}")


def _count_as_compiled() -> None:
    """With fullgraph=True, newer versions of dynamo refuse a call in which no frame was."""
    count = getattr(FRAMES, "set_fullgraph_compiled_frame_count", None)
    if count is not None and (frames := count(-1)) >= 0:
        count(frames + 1)


def _watched_callback(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def callback_from_stance(callback: Any) -> Any:
        chosen = original(callback)
        if not callback or chosen is None or not _C.hook_active():
            return chosen
        if isinstance(chosen, convert_frame.CatchErrorsWrapper):
            callback = chosen  # the stance may have forced a back end
        if "halfwatch_instrumented" not in vars(callback):
            with unwatched():  # it imports Inductor
                callback.halfwatch_instrumented = _instrumented_of(callback)
        instrumented = callback.halfwatch_instrumented
        if not isinstance(instrumented, _Instrumented):
            if instrumented is not None:
                _C.declare_warning(instrumented)
            _count_as_compiled()
            return None
        reach_compiler()
        if set_region := getattr(FRAMES, "set_eval_frame_isolate_recompiles_id", None):
            set_region(_INSTRUMENTED_REGION + 1 + set_region(-1))  # the caller puts it back
        return instrumented

    return callback_from_stance


def install(patch: Patch) -> None:
    patch.wrap(eval_frame, "_callback_from_stance", _watched_callback)
