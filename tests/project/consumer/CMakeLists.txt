# A user's project. The tests put the manual's snippets beside it, as manual.inc and manual.cmake.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

find_package(GTest CONFIG REQUIRED)
add_executable(app app.cpp)
add_executable(app_tests app_tests.cpp)
target_link_libraries(app_tests PRIVATE GTest::gtest_main)

if(HALFWATCH_GIT)
  include(FetchContent)
  FetchContent_Declare(halfwatch GIT_REPOSITORY "${HALFWATCH_GIT}" GIT_TAG HEAD OVERRIDE_FIND_PACKAGE)
endif()
include(manual.cmake)
