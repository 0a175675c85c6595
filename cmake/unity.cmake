# Most of the time that the compiler and clang-tidy spend on a file goes into LibTorch's headers, so
# the files of a folder are compiled as one. Their private names must therefore differ.
option(HALFWATCH_UNITY "Compile each folder as one file" ON)

function(halfwatch_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HALFWATCH_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_filename_component(folder "${source}" DIRECTORY)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endfunction()
