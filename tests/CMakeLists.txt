file(GLOB suite_sources CONFIGURE_DEPENDS cpp/*/*_test.cpp)
list(FILTER suite_sources EXCLUDE REGEX "/lines_test")
add_library(suite OBJECT ${suite_sources})
target_include_directories(suite PUBLIC .)
target_link_libraries(suite PUBLIC halfwatch_internal example_encoder GTest::gmock_main)
target_compile_options(suite PUBLIC -O0)
target_compile_definitions(suite PUBLIC HALFWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/support/fixtures")
target_precompile_headers(suite PRIVATE <ATen/ATen.h> <gmock/gmock.h> <filesystem> <thread>)
halfwatch_unite(suite WHOLE)

set(gpu_tests devices/cuda/kernel_ops_test.cpp devices/cuda/streams_test.cpp)
add_executable(halfwatch_tests)
target_link_libraries(halfwatch_tests PRIVATE suite halfwatch_objects halfwatch::torch halfwatch_backend)
if(HALFWATCH_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(halfwatch_tests PRIVATE ${gpu_tests})
  target_link_libraries(halfwatch_tests PRIVATE CUDA::cudart_static "${LibTorch_ROOT}/lib/libc10_cuda.so")
endif()
add_custom_target(cpp_tests DEPENDS halfwatch_tests emulated_gpu_tests other_device_tests lines_tests
  demo repair server)

# Programs as users build them.
add_library(test_plugin MODULE support/programs/plugin.cpp)
add_library(test_pool SHARED support/programs/pool.cpp)
add_executable(test_host support/programs/host.cpp)
add_executable(package_host support/programs/package_host.cpp)
target_link_libraries(package_host PRIVATE halfwatch::torch Threads::Threads)
add_executable(lines_tests cpp/naming/lines_test.cpp)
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
  target_sources(halfwatch_tests PRIVATE properties/fuzz/parsers.cpp properties/fuzz/properties_test.cpp)
  target_link_libraries(halfwatch_tests PRIVATE halfwatch_commands)
endif()
halfwatch_unite(halfwatch_tests)
target_precompile_headers(halfwatch_tests REUSE_FROM suite)
target_compile_options(halfwatch_tests PRIVATE -fPIC)  # as that header was compiled
if(HALFWATCH_SANITIZE MATCHES fuzzer)
  add_executable(halfwatch_fuzzer properties/fuzz/main.cpp properties/fuzz/parsers.cpp)
  target_compile_definitions(halfwatch_fuzzer PRIVATE HALFWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/support/fixtures")
  target_link_libraries(halfwatch_fuzzer PRIVATE
    halfwatch_objects halfwatch_commands halfwatch_backend -fsanitize=fuzzer)
endif()

add_test(NAME cpu COMMAND halfwatch_tests --gtest_filter=-*/gpu:Gpu* --gtest_brief=1)
add_test(NAME gpu COMMAND halfwatch_tests --gtest_filter=*/gpu:Gpu* --gtest_brief=1)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

# The kernels' own source on the host, and once more with an indexing bug that must be caught.
file(READ ../cuda/kernels.cuh kernels)
string(REPLACE "if (tail + me < count)" "if (tail + me <= count)" planted "${kernels}")
file(CONFIGURE OUTPUT planted/kernels.cuh CONTENT "${planted}" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../cuda/kernels.cuh)
add_library(emulator OBJECT devices/cuda/emulator.cpp)
target_include_directories(emulator PUBLIC . ../src ../include)
# Sanitizers do not follow its stack switches.
target_compile_options(emulator PUBLIC -O1 -fno-strict-aliasing -Wno-unknown-pragmas -fno-sanitize=all)
add_library(emulated_views OBJECT ../src/core/format.cpp ../src/scan/view.cpp)
target_link_libraries(emulated_views PRIVATE emulator)
foreach(variant kernels planted_bug)
  add_executable(emulated_${variant} devices/cuda/kernels_test.cpp)
  target_link_libraries(emulated_${variant} PRIVATE emulator emulated_views GTest::gmock_main)
endforeach()
target_include_directories(emulated_kernels PRIVATE ../cuda)
target_include_directories(emulated_planted_bug PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/planted")

if(NOT HALFWATCH_SANITIZE)
  add_test(NAME emulated_kernels COMMAND emulated_kernels --gtest_brief=1)
  add_test(NAME emulated_planted_bug COMMAND emulated_planted_bug --gtest_filter=*Contiguous*/fp16 --gtest_brief=1)
  set_tests_properties(emulated_planted_bug PROPERTIES PASS_REGULAR_EXPRESSION "FAILED  \\].*Contiguous")
endif()

# The suite once more, with the CUDA back end's host code on two emulated GPUs.
add_library(emulated_launch OBJECT devices/emulated_gpu/launch.cpp)
target_include_directories(emulated_launch PUBLIC devices/emulated_gpu/include ../cuda)
target_link_libraries(emulated_launch PRIVATE emulator)
add_library(emulated_gpu OBJECT
  devices/emulated_gpu/memory.cpp devices/emulated_gpu/runtime.cpp
  devices/emulated_gpu/torch_device.cpp devices/emulated_gpu/torch_differences.cpp devices/emulated_gpu/torch_kernels.cpp
  devices/emulated_gpu/collectives_test.cpp devices/emulated_gpu/costs_test.cpp devices/emulated_gpu/failures_test.cpp
  devices/emulated_gpu/machine_test.cpp ${gpu_tests})
target_link_libraries(emulated_gpu PUBLIC suite emulated_launch)
target_precompile_headers(emulated_gpu REUSE_FROM suite)
halfwatch_unite(emulated_gpu WHOLE)

function(add_emulated_gpu_tests name)
  add_executable(${name}_tests ../cuda/scanner.cpp ../cuda/slots.cpp $<TARGET_OBJECTS:emulator>)
  target_link_libraries(${name}_tests PRIVATE emulated_gpu emulated_launch suite halfwatch_objects)
  halfwatch_unite(${name}_tests WHOLE)
  # LibTorch has no stand-in here for sparse tensors or for a GPU's compiler.
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1
    --gtest_filter=*/gpu:Gpu*:Emulat*-*Tensors.MoreThan*:*Tensors.ComplexSparse*:*Fusion*)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT HALFWATCH_REQUIRE_GPU=1)
endfunction()
add_emulated_gpu_tests(emulated_gpu)

# A back end that is not CUDA's, with no change to the library.
add_executable(other_device_tests
  devices/other_device/backend.cpp devices/other_device/device_test.cpp devices/other_device/torch_device.cpp)
target_link_libraries(other_device_tests PRIVATE suite halfwatch_objects)
target_precompile_headers(other_device_tests REUSE_FROM suite)
target_compile_options(other_device_tests PRIVATE -fPIC)
halfwatch_unite(other_device_tests)
add_test(NAME other_device COMMAND other_device_tests --gtest_filter=OtherDevice* --gtest_brief=1)

# `make tsan` instruments all of the library, which takes minutes. This has only the back end, so
# what the rest allocates and frees must be ignored: its reference counts are not seen.
if(NOT HALFWATCH_SANITIZE)
  add_emulated_gpu_tests(emulated_gpu_tsan)
  target_compile_options(emulated_gpu_tsan_tests PRIVATE -fsanitize=thread -g1)
  target_link_options(emulated_gpu_tsan_tests PRIVATE -fsanitize=thread)
  set_property(TEST emulated_gpu_tsan APPEND PROPERTY ENVIRONMENT
    OMP_NUM_THREADS=1 TSAN_OPTIONS=ignore_interceptors_accesses=1)
endif()
