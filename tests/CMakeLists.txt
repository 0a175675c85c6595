halfwatch_require(GTest 1.12 GTest::gmock https://github.com/google/googletest.git v1.16.0 INSTALL_GTEST)

add_executable(halfwatch_tests
  cpp/capture_test.cpp cpp/gate_test.cpp cpp/hook_test.cpp cpp/late_test.cpp cpp/matchers_test.cpp
  cpp/naming_test.cpp cpp/options_test.cpp cpp/remedy_test.cpp cpp/report_test.cpp cpp/rules_test.cpp cpp/scan_test.cpp
  cpp/script_test.cpp cpp/threads_test.cpp cpp/thrown_test.cpp cpp/verdict_test.cpp)
target_link_libraries(halfwatch_tests PRIVATE halfwatch_objects halfwatch::torch halfwatch_cuda example_encoder GTest::gmock_main)
target_compile_options(halfwatch_tests PRIVATE -O0)
target_compile_definitions(halfwatch_tests PRIVATE HALFWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_precompile_headers(halfwatch_tests PRIVATE <ATen/ATen.h> <gmock/gmock.h> <filesystem> <thread>)
if(HALFWATCH_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(halfwatch_tests PRIVATE cuda/device_test.cpp)
  target_link_libraries(halfwatch_tests PRIVATE CUDA::cudart_static "${LibTorch_ROOT}/lib/libc10_cuda.so")
endif()
add_custom_target(cpp_tests DEPENDS halfwatch_tests lines_tests demo repair server)

# Programs as users build them.
add_library(test_plugin MODULE programs/plugin.cpp)
add_library(test_pool SHARED programs/pool.cpp)
add_executable(test_host programs/host.cpp)
add_executable(lines_tests programs/lines_test.cpp)
target_link_libraries(test_plugin PRIVATE halfwatch::torch)
target_link_libraries(test_host PRIVATE halfwatch::torch test_pool ${CMAKE_DL_LIBS})
target_link_libraries(lines_tests PRIVATE halfwatch::halfwatch GTest::gmock_main ${CMAKE_DL_LIBS})
# at::parallel_for is inline.
target_compile_options(test_host PRIVATE -fopenmp)
target_link_options(test_host PRIVATE -fopenmp)
target_compile_options(test_plugin PRIVATE -g1)
target_compile_options(test_host PRIVATE -g1)
target_compile_options(lines_tests PRIVATE -g)
foreach(program test_host lines_tests)
  target_compile_definitions(${program} PRIVATE HALFWATCH_PLUGIN="$<TARGET_FILE:test_plugin>")
  add_dependencies(${program} test_plugin)
endforeach()
add_test(NAME lines COMMAND lines_tests --gtest_brief=1)

if(TARGET halfwatch_commands)
  target_sources(halfwatch_tests PRIVATE fuzz/parsers.cpp fuzz/properties_test.cpp)
  target_link_libraries(halfwatch_tests PRIVATE halfwatch_commands)
endif()
halfwatch_unite(halfwatch_tests)
if(HALFWATCH_SANITIZE MATCHES fuzzer)
  add_executable(halfwatch_fuzzer fuzz/main.cpp fuzz/parsers.cpp)
  target_compile_definitions(halfwatch_fuzzer PRIVATE HALFWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
  target_link_libraries(halfwatch_fuzzer PRIVATE
    halfwatch_objects halfwatch_commands halfwatch_cuda -fsanitize=fuzzer)
endif()

add_test(NAME cpu COMMAND halfwatch_tests --gtest_filter=-*/gpu:Gpu.* --gtest_brief=1)
add_test(NAME gpu COMMAND halfwatch_tests --gtest_filter=*/gpu:Gpu.* --gtest_brief=1)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

# The kernels' own source on the host, and once more with an indexing bug that must be caught.
file(READ ../cuda/kernels.cuh kernels)
string(REPLACE "if (tail + me < count)" "if (tail + me <= count)" planted "${kernels}")
file(CONFIGURE OUTPUT planted/kernels.cuh CONTENT "${planted}" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../cuda/kernels.cuh)
add_library(emulator OBJECT cuda/emulator.cpp ../src/core/format.cpp ../src/scan/view.cpp)
target_include_directories(emulator PUBLIC . ../src ../include)
foreach(variant kernels planted_bug)
  add_executable(emulated_${variant} cuda/kernels_test.cpp)
  target_link_libraries(emulated_${variant} PRIVATE emulator GTest::gmock_main)
  target_compile_options(emulated_${variant} PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
endforeach()
target_include_directories(emulated_kernels PRIVATE ../cuda)
target_include_directories(emulated_planted_bug PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/planted")

if(NOT HALFWATCH_SANITIZE)  # sanitizers do not follow the emulator's stack switches
  add_test(NAME emulated_kernels COMMAND emulated_kernels --gtest_brief=1)
  add_test(NAME emulated_planted_bug COMMAND emulated_planted_bug --gtest_filter=*Contiguous*/fp16 --gtest_brief=1)
  set_tests_properties(emulated_planted_bug PROPERTIES PASS_REGULAR_EXPRESSION "FAILED  \\].*Contiguous")
endif()
