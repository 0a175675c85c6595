# Finds LibTorch without running its own CMake package, which needs a CUDA toolkit whenever
# LibTorch was built with CUDA. Defines halfwatch::torch, LibTorch_ROOT, LibTorch_VERSION and
# LibTorch_CUDA_MAJOR, which is empty if LibTorch loads no CUDA runtime.
#
# In order: LibTorch_ROOT or LIBTORCH (variables or environment), a Torch package that the project
# has found or named, CMAKE_PREFIX_PATH, LibTorch_FALLBACK, the torch of a Python interpreter.

set(_hints ${LibTorch_ROOT} $ENV{LibTorch_ROOT} ${LIBTORCH} $ENV{LIBTORCH})
if(_hints)
  list(GET _hints 0 _hints)
else()
  set(_hints ${TORCH_INSTALL_PREFIX})
  if(Torch_DIR)
    list(APPEND _hints "${Torch_DIR}/../../..")
  endif()
  string(REPLACE ":" ";" _prefixes "$ENV{CMAKE_PREFIX_PATH}")
  foreach(_prefix IN LISTS CMAKE_PREFIX_PATH _prefixes)
    list(APPEND _hints "${_prefix}" "${_prefix}/../..")
  endforeach()
  list(APPEND _hints ${LibTorch_FALLBACK})
  # With -E, Python looks past the isolated environment that pip builds in.
  foreach(_python "${Python_EXECUTABLE}" "${Python_EXECUTABLE};-E" "python3" "python3;-E")
    execute_process(
      COMMAND ${_python} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE _from_python OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    list(APPEND _hints ${_from_python})
  endforeach()
endif()

set(_root "")
foreach(_hint IN LISTS _hints)
  if(NOT _root AND EXISTS "${_hint}/lib/libtorch_cpu.so" AND EXISTS "${_hint}/include/ATen")
    get_filename_component(_root "${_hint}" ABSOLUTE)
  endif()
endforeach()

if(_root)
  set(LibTorch_ROOT "${_root}")
  file(STRINGS "${_root}/share/cmake/Torch/TorchConfigVersion.cmake" _line
       REGEX "^set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" LibTorch_VERSION "${_line}")

  # No header or CMake file of LibTorch has its CUDA version, but the runtime's soname does. A
  # runtime that is bundled has a hash in its name.
  set(LibTorch_CUDA_MAJOR "")
  if(EXISTS "${_root}/lib/libc10_cuda.so")
    set(_soname "libcudart(-[0-9a-f]+)?\\.so\\.([0-9]+)")
    file(STRINGS "${_root}/lib/libc10_cuda.so" _line REGEX "${_soname}" LIMIT_COUNT 1)
    if(_line MATCHES "${_soname}")
      set(LibTorch_CUDA_MAJOR "${CMAKE_MATCH_2}")
    endif()
  endif()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS _root VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Install torch, or set LibTorch_ROOT to the folder with lib/libtorch_cpu.so and include/ATen")

if(LibTorch_FOUND AND NOT TARGET halfwatch::torch)
  add_library(halfwatch::torch_cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(halfwatch::torch_cpu INTERFACE
    "${_root}/include" "${_root}/include/torch/csrc/api/include")
  target_compile_features(halfwatch::torch_cpu INTERFACE cxx_std_20)
  # libstdc++ goes first, since 2.11's wheel exports a std::filesystem::remove_all that crashes.
  target_link_libraries(halfwatch::torch_cpu INTERFACE
    "-Wl,--push-state,--no-as-needed,-lstdc++,--pop-state"
    "${_root}/lib/libtorch_cpu.so" "${_root}/lib/libc10.so")
  # Nothing calls into libtorch.so, but loading it is what registers the CUDA kernels.
  add_library(halfwatch::torch INTERFACE IMPORTED GLOBAL)
  target_link_libraries(halfwatch::torch INTERFACE
    "-Wl,--push-state,--no-as-needed,-lstdc++,\"${_root}/lib/libtorch.so\",--pop-state"
    halfwatch::torch_cpu)
endif()
