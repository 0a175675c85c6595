halfwatch_require(GTest 1.12 GTest::gmock https://github.com/google/googletest.git v1.16.0 INSTALL_GTEST)

add_executable(halfwatch_tests
  cpp/capture_test.cpp cpp/hook_test.cpp cpp/late_test.cpp cpp/matchers_test.cpp cpp/naming_test.cpp
  cpp/options_test.cpp cpp/remedy_test.cpp cpp/report_test.cpp cpp/rules_test.cpp cpp/scan_test.cpp
  cpp/script_test.cpp cpp/threads_test.cpp cpp/thrown_test.cpp cpp/verdict_test.cpp)
target_link_libraries(halfwatch_tests PRIVATE halfwatch_objects halfwatch_cuda example_encoder GTest::gmock_main)
target_compile_options(halfwatch_tests PRIVATE -O0)
target_compile_definitions(halfwatch_tests PRIVATE HALFWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_precompile_headers(halfwatch_tests PRIVATE <ATen/ATen.h> <gmock/gmock.h> <filesystem> <thread>)
if(HALFWATCH_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(halfwatch_tests PRIVATE cuda/device_test.cpp)
  target_link_libraries(halfwatch_tests PRIVATE CUDA::cudart_static "${LibTorch_ROOT}/lib/libc10_cuda.so")
endif()
add_custom_target(cpp_tests DEPENDS halfwatch_tests demo repair server)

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
