file(READ report/page.html HALFWATCH_PAGE)
file(READ report/page.js page_script)
string(REPLACE "/*SCRIPT*/" "${page_script}" HALFWATCH_PAGE "${HALFWATCH_PAGE}")
configure_file(report/page.h.in generated/report/page.h @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.html report/page.js)

# What the library's own sources, and the tests of its parts, compile with.
add_library(halfwatch_internal INTERFACE)
target_include_directories(halfwatch_internal INTERFACE . ../include "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_link_libraries(halfwatch_internal INTERFACE
  halfwatch::torch halfwatch_fmt hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# These need few or none of LibTorch's headers.
add_library(halfwatch_plain OBJECT
  hook/compiled.cpp hook/op_table.cpp hook/torch_version.cpp
  report/document.cpp report/html.cpp report/json.cpp report/report.cpp report/sites.cpp
  report/text.cpp report/totals.cpp
  scan/format.cpp scan/pool.cpp scan/simd.cpp scan/view.cpp)
# The command and the binding use these too.
add_library(halfwatch_files OBJECT report/files.cpp report/words.cpp)
target_include_directories(halfwatch_files INTERFACE .)

add_library(halfwatch_core OBJECT
  hook/common_ops.cpp hook/frame.cpp hook/fusion.cpp hook/hook.cpp hook/host.cpp
  hook/inferred_names.cpp hook/module_index.cpp hook/op.cpp hook/script_names.cpp
  remedy/apply.cpp remedy/compare.cpp remedy/diff.cpp remedy/find_plan.cpp remedy/forecast.cpp
  remedy/plan.cpp remedy/shadows.cpp
  scan/cpu.cpp scan/scanner.cpp scan/tensor.cpp
  verdict/capture.cpp verdict/comparisons.cpp verdict/consumers.cpp verdict/judge.cpp
  verdict/ledger.cpp verdict/operands.cpp verdict/origin.cpp verdict/record.cpp verdict/replay.cpp
  verdict/rules.cpp verdict/step.cpp verdict/suspects.cpp verdict/thrown.cpp
  watch/backlog.cpp watch/collectives.cpp watch/intake.cpp watch/monitor.cpp
  watch/routine.cpp watch/session.cpp watch/watch.cpp)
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
