add_library(example_encoder STATIC encoder.cpp)
target_include_directories(example_encoder PUBLIC .)
# Only its header: the tests link the library's objects in place of the library.
target_include_directories(example_encoder PUBLIC ../include)
target_link_libraries(example_encoder PUBLIC halfwatch::torch_cpu)
target_compile_options(example_encoder PRIVATE -g1)

foreach(example demo repair)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE halfwatch::halfwatch example_encoder)
  target_compile_options(${example} PRIVATE -g1)
endforeach()

# With debug information, which gives a finding its line. decode is not linked with halfwatch.
add_library(example_decoder OBJECT decoder.cpp)
target_link_libraries(example_decoder PUBLIC halfwatch::torch)
target_compile_options(example_decoder PRIVATE -g INTERFACE -g1)
add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE example_decoder)
add_executable(decode_watched decode_watched.cpp)
target_link_libraries(decode_watched PRIVATE halfwatch::halfwatch example_decoder)

# No test runs these two, so only the make targets that do build them.
add_executable(shipped EXCLUDE_FROM_ALL shipped.cpp)
target_link_libraries(shipped PRIVATE halfwatch::torch)

if(HALFWATCH_BUILD_TESTS)
  add_executable(package_test EXCLUDE_FROM_ALL package_test.cpp)
  target_link_libraries(package_test PRIVATE halfwatch::gtest)
endif()

foreach(example demo repair)
  add_test(NAME example.${example} COMMAND ${example})
endforeach()

find_package(prometheus-cpp CONFIG QUIET)
if(prometheus-cpp_FOUND)
  add_executable(server server.cpp)
  target_link_libraries(server PRIVATE halfwatch::halfwatch prometheus-cpp::core)
  target_compile_options(server PRIVATE -g1)
  add_test(NAME example.server COMMAND server 4000)
else()
  add_custom_target(server)
  add_test(NAME example.server COMMAND "${CMAKE_COMMAND}" -E echo "prometheus-cpp is not installed")
  set_tests_properties(example.server PROPERTIES SKIP_REGULAR_EXPRESSION "not installed")
endif()
