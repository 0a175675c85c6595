find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(halfwatch_python MODULE WITH_SOABI
  binding/host.cpp binding/host_reads.cpp binding/module.cpp binding/names.cpp binding/probe.cpp binding/repair.cpp
  binding/results.cpp binding/sampler.cpp binding/signals.cpp)
halfwatch_unite(halfwatch_python)
add_custom_command(OUTPUT docstrings.inc
  COMMAND Python::Interpreter binding/docstrings.py halfwatch/_C.pyi "${CMAKE_CURRENT_BINARY_DIR}/docstrings.inc"
  DEPENDS binding/docstrings.py halfwatch/_C.pyi WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" VERBATIM)
target_sources(halfwatch_python PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/docstrings.inc")
target_include_directories(halfwatch_python PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
set_target_properties(halfwatch_python PROPERTIES
  OUTPUT_NAME _C INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR};$ORIGIN/../torch/lib")
target_link_libraries(halfwatch_python PRIVATE
  halfwatch halfwatch_commands halfwatch_files "${LibTorch_ROOT}/lib/libtorch_python.so")
# torch's headers use its own pybind11, which its wheels ship.
if(NOT EXISTS "${LibTorch_ROOT}/include/pybind11/pybind11.h")
  find_package(pybind11 CONFIG REQUIRED)
  target_link_libraries(halfwatch_python PRIVATE pybind11::headers)
endif()

file(GENERATE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt" CONTENT "${LibTorch_VERSION}\n")
if(NOT SKBUILD)
  set(only_on_request EXCLUDE_FROM_ALL)
endif()
install(TARGETS halfwatch_python DESTINATION . COMPONENT python ${only_on_request})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt" DESTINATION . COMPONENT python ${only_on_request})
