halfwatch_require(benchmark 1.7 benchmark::benchmark_main https://github.com/google/benchmark.git v1.9.1
  BENCHMARK_ENABLE_TESTING BENCHMARK_ENABLE_INSTALL)

add_executable(halfwatch_bench EXCLUDE_FROM_ALL read.cpp scan_bench.cpp watch_bench.cpp package_bench.cpp)
target_include_directories(halfwatch_bench PRIVATE .)
target_link_libraries(halfwatch_bench PRIVATE halfwatch::halfwatch example_encoder hwy::hwy benchmark::benchmark_main)

if(HALFWATCH_WITH_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(halfwatch_gpu_bench gpu_bench.cpp gpu_read.cu)
  set_target_properties(halfwatch_gpu_bench PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(halfwatch_gpu_bench PRIVATE
    halfwatch::halfwatch example_encoder CUDA::cudart_static benchmark::benchmark_main)
endif()
