file(READ render/page.html HALFWATCH_PAGE)
file(READ render/page.js page_script)
string(REPLACE "/*SCRIPT*/" "${page_script}" HALFWATCH_PAGE "${HALFWATCH_PAGE}")
file(READ render/history.js history_script)
string(REPLACE "/*HISTORY*/" "${history_script}" HALFWATCH_PAGE "${HALFWATCH_PAGE}")
configure_file(render/page.h.in generated/render/page.h @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS render/page.html render/page.js render/history.js)

# What the library's own sources, and the tests of its parts, compile with.
add_library(halfwatch_internal INTERFACE)
target_include_directories(halfwatch_internal INTERFACE . ../include "${CMAKE_CURRENT_BINARY_DIR}/generated")
# As LibTorch's releases are built. Without it, RecordFunction checks a member that they do not have.
target_compile_definitions(halfwatch_internal INTERFACE NDEBUG)
target_link_libraries(halfwatch_internal INTERFACE
  halfwatch::torch_cpu halfwatch_fmt hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# These need few or none of LibTorch's headers.
add_library(halfwatch_plain OBJECT
  core/format.cpp core/history.cpp core/regressions.cpp core/report.cpp core/sites.cpp
  core/totals.cpp core/trend.cpp
  naming/native_lines.cpp naming/python_lines.cpp naming/return_addresses.cpp
  scan/pool.cpp scan/simd.cpp scan/view.cpp
  shadow/few_rows.cpp shadow/patches.cpp
  verdict/elements.cpp
  render/document.cpp render/fixes.cpp render/html.cpp render/json.cpp render/text.cpp render/wording.cpp
  watch/imports.cpp watch/packages.cpp)
target_link_libraries(halfwatch_plain PRIVATE halfwatch_backtrace)
# Each includes itself.
set_source_files_properties(scan/simd.cpp shadow/few_rows.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Its sums stay in registers only if its loops are unrolled.
set_source_files_properties(shadow/few_rows.cpp PROPERTIES COMPILE_OPTIONS -O3)
# The command and the binding use these too.
add_library(halfwatch_files OBJECT
  core/cause.cpp core/files.cpp core/formula.cpp core/json_reader.cpp core/launch.cpp render/words.cpp)
target_include_directories(halfwatch_files INTERFACE .)

add_library(halfwatch_core OBJECT
  torch_private/autograd.cpp torch_private/distributed.cpp torch_private/script_frames.cpp
  torch_private/tensors.cpp torch_private/thread_state.cpp
  ops/arithmetic.cpp ops/attention.cpp ops/compare.cpp ops/contract.cpp ops/exponents.cpp ops/fused.cpp
  ops/model.cpp ops/move.cpp ops/image_gradients.cpp ops/norm.cpp ops/op.cpp ops/range.cpp ops/reduce.cpp ops/scaled.cpp ops/split.cpp
  ops/table.cpp ops/unary.cpp
  scan/cpu.cpp scan/parallel.cpp scan/scanner.cpp scan/tensor.cpp
  naming/call_stack.cpp naming/filters.cpp naming/forward_names.cpp naming/frame.cpp naming/host.cpp
  naming/inferred_names.cpp naming/module_index.cpp
  naming/script_names.cpp naming/script_stack.cpp
  trace/keep.cpp trace/record.cpp trace/sketch.cpp trace/step.cpp trace/storage.cpp
  shadow/block.cpp shadow/dense.cpp shadow/dense_product.cpp shadow/dense_replayer.cpp
  shadow/elements.cpp
  shadow/evaluator.cpp shadow/layout.cpp shadow/marks.cpp shadow/move_map.cpp
  shadow/part_call.cpp shadow/replay.cpp shadow/replayer.cpp
  verdict/analyzer.cpp verdict/detect.cpp verdict/disorder.cpp verdict/fix_trial.cpp verdict/observed.cpp
  verdict/operands.cpp verdict/origins.cpp verdict/propagate.cpp verdict/shadow_taint.cpp
  verdict/rework.cpp verdict/row_bounds.cpp verdict/stats_taint.cpp verdict/survey.cpp verdict/taint_table.cpp
  verdict/thrown.cpp verdict/true_values.cpp
  watch/backlog.cpp watch/capture.cpp watch/collectives.cpp watch/fast_path.cpp watch/holders.cpp
  watch/intake.cpp watch/monitor.cpp watch/sampler.cpp watch/weight_sample.cpp
  watch/pipeline.cpp watch/report_builder.cpp watch/scatter.cpp watch/session.cpp watch/writes.cpp
  sources/common_ops.cpp sources/forks.cpp sources/frames.cpp sources/fusion.cpp sources/guards.cpp
  sources/hook.cpp sources/kernel.cpp sources/probes.cpp sources/threads.cpp sources/views.cpp)
# The demo's preset leaves out the folders that a watch does not need.
if(NOT HALFWATCH_WATCH_ONLY)
  target_sources(halfwatch_core PRIVATE
    sources/claims.cpp exec/ending.cpp exec/process.cpp
    remedy/advice.cpp remedy/apply.cpp remedy/compare.cpp remedy/diff.cpp remedy/distance.cpp
    remedy/find_plan.cpp remedy/footprint.cpp remedy/forecast.cpp remedy/plan.cpp remedy/search.cpp
    remedy/simulation.cpp remedy/throws.cpp remedy/unfused.cpp remedy/wide_limits.cpp
    repair/account.cpp repair/deviation.cpp repair/growth.cpp repair/needs.cpp repair/observer.cpp
    repair/outliers.cpp repair/own_casts.cpp repair/program.cpp repair/repair.cpp repair/script.cpp repair/script_graph.cpp
    repair/ranges.cpp repair/rescaler.cpp repair/scaled.cpp repair/sizes.cpp repair/units.cpp)
endif()
target_precompile_headers(halfwatch_core PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <ATen/core/ivalue.h> <ATen/record_function.h>
  <fmt/format.h> <algorithm> <filesystem> <map> <span>)

# The objects of the whole library, less the CUDA back end.
add_library(halfwatch_objects INTERFACE)
foreach(part halfwatch_plain halfwatch_files halfwatch_core)
  target_link_libraries(${part} PRIVATE halfwatch_internal)
  target_compile_options(${part} PRIVATE -fno-plt -fno-semantic-interposition)
  halfwatch_unite(${part})
  target_sources(halfwatch_objects INTERFACE $<TARGET_OBJECTS:${part}>)
endforeach()
target_link_libraries(halfwatch_objects INTERFACE halfwatch_internal halfwatch_backtrace)

add_library(halfwatch SHARED)
add_library(halfwatch::halfwatch ALIAS halfwatch)
file(GLOB_RECURSE public_headers CONFIGURE_DEPENDS ../include/*.h)
target_sources(halfwatch PUBLIC FILE_SET HEADERS BASE_DIRS ../include FILES ${public_headers})
# It does not load libtorch.so itself, or `halfwatch exec` would give CUDA to a program without it.
target_link_libraries(halfwatch
  INTERFACE halfwatch::torch
  PRIVATE $<BUILD_INTERFACE:halfwatch_objects> $<BUILD_INTERFACE:halfwatch_backend>)
# The hook stays registered with LibTorch for good, so the library must never be unloaded.
target_link_options(halfwatch PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:-z,nodelete")

if(HALFWATCH_BUILD_CLI OR HALFWATCH_BUILD_PYTHON)
  # What the command and `python -m halfwatch` share.
  add_library(halfwatch_commands STATIC EXCLUDE_FROM_ALL
    inputs/arrays.cpp inputs/dtypes.cpp inputs/made_up.cpp inputs/npy.cpp inputs/pickle.cpp
    inputs/safetensors.cpp inputs/torch_archive.cpp
    cli/checks.cpp cli/children.cpp cli/inputs.cpp)
  halfwatch_unite(halfwatch_commands)
  target_link_libraries(halfwatch_commands PRIVATE halfwatch_internal libzip::zip)
  target_precompile_headers(halfwatch_commands REUSE_FROM halfwatch_core)
  target_compile_options(halfwatch_commands PRIVATE -fno-plt -fno-semantic-interposition)
endif()

if(HALFWATCH_BUILD_CLI)
  halfwatch_require(CLI11 2 CLI11::CLI11 https://github.com/CLIUtils/CLI11.git v2.5.0)
  add_executable(halfwatch_cli
    cli/commands.cpp cli/conversion.cpp cli/exec.cpp cli/main.cpp cli/model.cpp cli/package.cpp)
  halfwatch_unite(halfwatch_cli)
  set_target_properties(halfwatch_cli PROPERTIES OUTPUT_NAME halfwatch)
  target_compile_options(halfwatch_cli PRIVATE -O0)  # it only parses flags and calls the library
  target_compile_definitions(halfwatch_cli PRIVATE HALFWATCH_VERSION="${PROJECT_VERSION}")
  target_link_libraries(halfwatch_cli PRIVATE
    halfwatch halfwatch_commands halfwatch_files halfwatch_internal CLI11::CLI11)

  add_library(halfwatch_preload SHARED exec/preload.cpp)
  target_include_directories(halfwatch_preload PRIVATE .)
  target_include_directories(halfwatch_preload SYSTEM PRIVATE
    $<TARGET_PROPERTY:halfwatch::torch_cpu,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(halfwatch_preload PRIVATE -fno-exceptions -fno-threadsafe-statics)
  target_link_libraries(halfwatch_preload PRIVATE -Wl,--as-needed Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(halfwatch_preload PROPERTIES BUILD_RPATH "$ORIGIN")
  add_dependencies(halfwatch_cli halfwatch_preload)
endif()
