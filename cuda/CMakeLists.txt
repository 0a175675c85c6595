set(with_cuda OFF)
if(HALFWATCH_CUDA AND EXISTS "${LibTorch_ROOT}/lib/libc10_cuda.so")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(with_cuda ON)
  endif()
endif()
if(HALFWATCH_CUDA AND NOT HALFWATCH_CUDA STREQUAL "AUTO" AND NOT with_cuda)
  message(FATAL_ERROR "HALFWATCH_CUDA needs nvcc on the PATH and a LibTorch built with CUDA")
endif()

# The scanner compiles c10's CUDA headers against the toolkit's, whose ABI holds only within a
# major version.
if(with_cuda)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
  if(NOT LibTorch_CUDA_MAJOR OR NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
    message(WARNING "Cannot tell whether ${CMAKE_CUDA_COMPILER} and LibTorch are of the same CUDA version")
  elseif(NOT CMAKE_MATCH_2 EQUAL LibTorch_CUDA_MAJOR)
    string(CONCAT mismatch
      "The toolkit is CUDA ${CMAKE_MATCH_1}, but LibTorch was built with CUDA ${LibTorch_CUDA_MAJOR}. "
      "Set CMAKE_CUDA_COMPILER (now ${CMAKE_CUDA_COMPILER}) to an nvcc ${LibTorch_CUDA_MAJOR}, "
      "or use a LibTorch for CUDA ${CMAKE_MATCH_2}.")
    if(NOT HALFWATCH_CUDA STREQUAL "AUTO")
      message(FATAL_ERROR "${mismatch}")
    endif()
    message(WARNING "${mismatch} Building without CUDA.")
    set(with_cuda OFF)
  endif()
endif()
message(STATUS "halfwatch: CUDA scanner ${with_cuda}")
set(HALFWATCH_WITH_CUDA ${with_cuda} PARENT_SCOPE)

if(NOT with_cuda)
  add_library(halfwatch_backend STATIC absent.cpp)
  target_link_libraries(halfwatch_backend PRIVATE halfwatch_internal)
  return()
endif()

# Every architecture from sm_75 that the toolkit knows, and PTX for those after it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES OR NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  set(architectures "")
  foreach(number 75 80 86 89 90 100 103 110 120 121)
    if(known MATCHES "sm_${number}\n")
      list(APPEND architectures ${number}-real)
      set(newest ${number})
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual CACHE STRING "CUDA architectures" FORCE)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

add_library(halfwatch_kernels STATIC launch.cu)
target_include_directories(halfwatch_kernels PUBLIC . ../src ../include)
target_link_libraries(halfwatch_kernels PUBLIC CUDA::cudart_static)
target_compile_options(halfwatch_kernels PRIVATE
  -std=c++20 --threads=0 "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error")

add_library(halfwatch_backend STATIC scanner.cpp slots.cpp)
target_link_libraries(halfwatch_backend PRIVATE
  halfwatch_internal halfwatch_kernels "${LibTorch_ROOT}/lib/libc10_cuda.so")
