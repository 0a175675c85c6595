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
