"""The generated C++ and Python that calls a probe. See include/halfwatch/detail/probe.h."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

VERSION = 1
# Generated code that holds this has probes.
MARK = "halfwatch probes"

CPP_HEADER = f"""
// {MARK}
#ifndef HALFWATCH_PROBES
#define HALFWATCH_PROBES
#include <cstdint>
#include <initializer_list>
extern "C" {{
__attribute__((weak, visibility("default"))) void halfwatch_probe(uint32_t, const void*);
// Null in a program without halfwatch, which sets it if it is loaded later.
__attribute__((weak, visibility("default"))) void (*halfwatch_probe_slot)(uint32_t, const void*) =
    halfwatch_probe;
}}
namespace {{
class HalfwatchProbe {{
 public:
  using Tensors = std::initializer_list<AtenTensorHandle>;
  __attribute__((noinline)) void before(const char* description, void** cache, Tensors tensors,
                                        std::initializer_list<double> sizes, void* stream) {{
    probe_ = __atomic_load_n(&halfwatch_probe_slot, __ATOMIC_RELAXED);
    if (probe_ == nullptr) return;
    call_ = {{0, description, cache, &state_, tensors.begin(), (int64_t)tensors.size(),
             sizes.begin(), (int64_t)sizes.size(), stream}};
    probe_({VERSION}, &call_);
  }}
  __attribute__((noinline)) void after(Tensors tensors, int32_t event = 1) {{
    if (state_ == nullptr) return;
    call_ = {{event, call_.description, call_.cache, &state_, tensors.begin(),
             (int64_t)tensors.size(), nullptr, 0, call_.stream}};
    probe_({VERSION}, &call_);
  }}
  ~HalfwatchProbe() {{ after({{}}, 2); }}

 private:
  struct {{
    int32_t event;
    const char* description;
    void** cache;
    void** state;
    const AtenTensorHandle* tensors;
    int64_t tensor_count;
    const double* sizes;
    int64_t size_count;
    void* stream;
  }} call_;
  void (*probe_)(uint32_t, const void*) = nullptr;
  void* state_ = nullptr;
}};
}}
#endif
"""
PYTHON_HEADER = f"import halfwatch  # {MARK}"


class Lines(NamedTuple):
    header: str
    before: str
    after: str


def cpp_declaration(probe: str) -> str:
    return f"HalfwatchProbe {probe};"


def in_cpp(
    probe: str,
    text: str,
    before: Sequence[str],
    after: Sequence[str],
    sizes: Sequence[str],
    stream: str,
) -> Lines:
    """`text` is ASCII. Inductor may put the code into a string of its own, so no quote stays."""
    literal = re.sub(r"""["'\\?#]""", lambda found: f"\\{ord(found[0]):03o}", text)
    numbers = ", ".join(f"static_cast<double>({size})" for size in sizes)
    arguments = f'"{literal}", &cache, {{{", ".join(before)}}}, {{{numbers}}}, {stream}'
    return Lines(
        "",
        f"{{ static void* cache; {probe}.before({arguments}); }}",
        f"{probe}.after({{{', '.join(after)}}});",
    )


def in_python(
    text: str, before: Sequence[str], after: Sequence[str], sizes: Sequence[str]
) -> Lines:
    def as_tuple(items: Sequence[str]) -> str:
        return f"({''.join(f'{item}, ' for item in items)})"

    probe = f"halfwatch_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return Lines(
        f"{probe} = halfwatch._C.Probe({text!r})",
        f"{probe}.before({as_tuple(before)}, {as_tuple(sizes)})",
        f"{probe}.after({as_tuple(after)})",
    )
