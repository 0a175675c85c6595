file(READ render/page.html HALFWATCH_PAGE)
file(READ render/page.js page_script)
string(REPLACE "/*SCRIPT*/" "${page_script}" HALFWATCH_PAGE "${HALFWATCH_PAGE}")
configure_file(render/page.h.in generated/render/page.h @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS render/page.html render/page.js)

# What the library's own sources, and the tests of its parts, compile with.
add_library(halfwatch_internal INTERFACE)
target_include_directories(halfwatch_internal INTERFACE . ../include "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_link_libraries(halfwatch_internal INTERFACE
  halfwatch::torch halfwatch_fmt hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# These need few or none of LibTorch's headers.
add_library(halfwatch_plain OBJECT
  core/format.cpp core/op_table.cpp core/report.cpp core/sites.cpp core/torch_version.cpp core/totals.cpp
  scan/pool.cpp scan/simd.cpp scan/view.cpp
  shadow/patches.cpp
  verdict/elements.cpp
  render/document.cpp render/fixes.cpp render/html.cpp render/json.cpp render/text.cpp render/wording.cpp
  watch/packages.cpp)
# The command and the binding use these too.
add_library(halfwatch_files OBJECT core/files.cpp render/words.cpp)
target_include_directories(halfwatch_files INTERFACE .)

add_library(halfwatch_core OBJECT
  core/filters.cpp core/op.cpp
  scan/cpu.cpp scan/scanner.cpp scan/tensor.cpp
  naming/host.cpp naming/inferred_names.cpp naming/module_index.cpp naming/script_names.cpp
  trace/record.cpp trace/step.cpp trace/storage.cpp
  shadow/dense.cpp shadow/elements.cpp shadow/indirect.cpp shadow/layout.cpp shadow/move_map.cpp
  shadow/replay.cpp shadow/replayer.cpp shadow/split.cpp
  verdict/bounds.cpp verdict/carriers.cpp verdict/damage.cpp verdict/detect.cpp verdict/docket.cpp
  verdict/follow.cpp verdict/judge.cpp verdict/marked.cpp verdict/results.cpp verdict/settle.cpp
  verdict/thrown.cpp
  watch/backlog.cpp watch/capture.cpp watch/collectives.cpp watch/intake.cpp watch/ledger.cpp
  watch/monitor.cpp watch/routine.cpp watch/session.cpp
  sources/common_ops.cpp sources/frames.cpp sources/fusion.cpp sources/guards.cpp sources/hook.cpp
  remedy/apply.cpp remedy/compare.cpp remedy/diff.cpp remedy/distance.cpp remedy/find_plan.cpp
  remedy/forecast.cpp remedy/plan.cpp)
target_precompile_headers(halfwatch_core PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <ATen/core/ivalue.h> <ATen/record_function.h>
  <fmt/format.h> <algorithm> <filesystem> <map> <span>)

# The objects of the whole library, less the CUDA back end.
add_library(halfwatch_objects INTERFACE)
foreach(part halfwatch_plain halfwatch_files halfwatch_core)
  target_link_libraries(${part} PRIVATE halfwatch_internal)
  target_compile_options(${part} PRIVATE -fno-plt -fno-semantic-interposition)
  target_sources(halfwatch_objects INTERFACE $<TARGET_OBJECTS:${part}>)
endforeach()
target_link_libraries(halfwatch_objects INTERFACE halfwatch_internal)

add_library(halfwatch SHARED)
add_library(halfwatch::halfwatch ALIAS halfwatch)
file(GLOB_RECURSE public_headers CONFIGURE_DEPENDS ../include/*.h)
target_sources(halfwatch PUBLIC FILE_SET HEADERS BASE_DIRS ../include FILES ${public_headers})
target_link_libraries(halfwatch
  PUBLIC halfwatch::torch
  PRIVATE $<BUILD_INTERFACE:halfwatch_objects> $<BUILD_INTERFACE:halfwatch_cuda>)
# The hook stays registered with LibTorch for good, so the library must never be unloaded.
target_link_options(halfwatch PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:-z,nodelete")

# What the command and `python -m halfwatch` share.
add_library(halfwatch_checks OBJECT EXCLUDE_FROM_ALL cli/checks.cpp)
target_link_libraries(halfwatch_checks PRIVATE halfwatch_internal)

if(HALFWATCH_BUILD_CLI)
  halfwatch_require(CLI11 2 CLI11::CLI11 https://github.com/CLIUtils/CLI11.git v2.5.0)
  add_executable(halfwatch_cli
    cli/archive.cpp cli/commands.cpp cli/dtypes.cpp cli/inputs.cpp cli/main.cpp cli/model.cpp)
  set_target_properties(halfwatch_cli PROPERTIES OUTPUT_NAME halfwatch)
  target_compile_definitions(halfwatch_cli PRIVATE HALFWATCH_VERSION="${PROJECT_VERSION}")
  target_link_libraries(halfwatch_cli PRIVATE
    halfwatch halfwatch_checks halfwatch_files halfwatch_fmt CLI11::CLI11)
endif()
