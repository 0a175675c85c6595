# Most of the time that the compiler and clang-tidy spend on a file goes into LibTorch's headers, so
# the files of a folder, or of a whole target, are compiled as one. Their private names must
# therefore differ. WHOLE is the least work, and suits builds that are made once and not optimised.
set(HALFWATCH_UNITY ON CACHE STRING "Compile as one file each folder (ON), each target (WHOLE) or nothing (OFF)")

# halfwatch_unite(<target> [WHOLE])
function(halfwatch_unite target)
  if(NOT HALFWATCH_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  if("WHOLE" IN_LIST ARGN OR HALFWATCH_UNITY STREQUAL "WHOLE")
    set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(folder "${source}" DIRECTORY)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endfunction()
