# The small libraries come from the system if it has them, and are fetched otherwise. To build
# offline, point FETCHCONTENT_SOURCE_DIR_<NAME> at a copy.

include(FetchContent)
find_package(Threads REQUIRED)

function(halfwatch_fetch name repository tag)
  message(STATUS "halfwatch: ${name} is not installed; fetching ${tag} from ${repository}")
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  foreach(switch IN LISTS ARGN)
    set(${switch} OFF)
  endforeach()
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(${name})
endfunction()

# halfwatch_require(<package> <version> <target> <repository> <tag> [<switches to turn off>...])
macro(halfwatch_require package version target repository tag)
  if(NOT TARGET ${target})
    find_package(${package} ${version} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target})
    halfwatch_fetch(${package} ${repository} ${tag} ${ARGN})
  endif()
endmacro()

# Exactly one fmt: LibTorch's own if it ships one, since its headers would shadow any other.
add_library(halfwatch_fmt INTERFACE)
if(EXISTS "${LibTorch_ROOT}/include/fmt/format.h")
  target_include_directories(halfwatch_fmt SYSTEM INTERFACE "${LibTorch_ROOT}/include")
  target_compile_definitions(halfwatch_fmt INTERFACE FMT_HEADER_ONLY=1)
else()
  halfwatch_require(fmt 9 fmt::fmt-header-only https://github.com/fmtlib/fmt.git 11.1.4 FMT_INSTALL)
  target_link_libraries(halfwatch_fmt INTERFACE fmt::fmt-header-only)
endif()

halfwatch_require(nlohmann_json 3.11 nlohmann_json::nlohmann_json
  https://github.com/nlohmann/json.git v3.11.3)

find_package(hwy 1.0 CONFIG QUIET)
if(NOT TARGET hwy::hwy)
  halfwatch_fetch(hwy https://github.com/google/highway.git 1.2.0
    HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_TESTS HWY_ENABLE_INSTALL)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()

# libbacktrace comes with GCC on Debian and Ubuntu. It has no CMake build of its own.
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-libgcc-file-name
  OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(gcc_folder "${libgcc}" DIRECTORY)
find_library(HALFWATCH_BACKTRACE libbacktrace.a HINTS "${gcc_folder}")
find_file(HALFWATCH_BACKTRACE_H backtrace.h HINTS "${gcc_folder}/include")
if(NOT HALFWATCH_BACKTRACE OR NOT HALFWATCH_BACKTRACE_H)
  message(STATUS "halfwatch: libbacktrace is not installed; fetching and building it")
  FetchContent_Declare(libbacktrace GIT_REPOSITORY https://github.com/ianlancetaylor/libbacktrace.git
    GIT_TAG 793921876c981ce49759114d7bb89bb89b2d3a2d)
  FetchContent_MakeAvailable(libbacktrace)
  file(MAKE_DIRECTORY "${libbacktrace_BINARY_DIR}")
  execute_process(COMMAND sh -c "sh \"$0\"/configure --with-pic && make" "${libbacktrace_SOURCE_DIR}"
    WORKING_DIRECTORY "${libbacktrace_BINARY_DIR}" OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  set(HALFWATCH_BACKTRACE "${libbacktrace_BINARY_DIR}/.libs/libbacktrace.a" CACHE FILEPATH "" FORCE)
  set(HALFWATCH_BACKTRACE_H "${libbacktrace_SOURCE_DIR}/backtrace.h" CACHE FILEPATH "" FORCE)
endif()
# A copy, since the rest of GCC's own headers would break Clang. native_lines.cpp explains --wrap.
configure_file("${HALFWATCH_BACKTRACE_H}" backtrace/backtrace.h COPYONLY)
add_library(halfwatch_backtrace INTERFACE)
target_include_directories(halfwatch_backtrace SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/backtrace")
target_link_libraries(halfwatch_backtrace INTERFACE "${HALFWATCH_BACKTRACE}" -Wl,--wrap=dl_iterate_phdr)

# For .npz files. Debian's CMake package for libzip needs its tools, so it is not used.
if(HALFWATCH_BUILD_CLI OR HALFWATCH_BUILD_PYTHON)
  find_library(HALFWATCH_ZIP zip)
  find_path(HALFWATCH_ZIP_INCLUDE zip.h)
  if(NOT TARGET libzip::zip AND HALFWATCH_ZIP AND HALFWATCH_ZIP_INCLUDE)
    add_library(libzip::zip UNKNOWN IMPORTED)
    set_target_properties(libzip::zip PROPERTIES
      IMPORTED_LOCATION "${HALFWATCH_ZIP}" INTERFACE_INCLUDE_DIRECTORIES "${HALFWATCH_ZIP_INCLUDE}")
  elseif(NOT TARGET libzip::zip)
    halfwatch_fetch(libzip https://github.com/nih-at/libzip.git v1.11.3
      BUILD_TOOLS BUILD_REGRESS BUILD_OSSFUZZ BUILD_EXAMPLES BUILD_DOC LIBZIP_DO_INSTALL ENABLE_GNUTLS
      ENABLE_MBEDTLS ENABLE_OPENSSL ENABLE_BZIP2 ENABLE_LZMA ENABLE_ZSTD)
  endif()
endif()
