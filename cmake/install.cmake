include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/halfwatch")
if(SKBUILD)
  # A wheel finds the user's own torch beside it, and records no path of the build machine.
  set(torch_rpath "$ORIGIN/../../torch/lib")
  set(HALFWATCH_BUILT_AGAINST "")
else()
  set(torch_rpath "${LibTorch_ROOT}/lib")
  set(HALFWATCH_BUILT_AGAINST "${LibTorch_ROOT}")
endif()

set_target_properties(halfwatch PROPERTIES INSTALL_RPATH "${torch_rpath}")
install(TARGETS halfwatch EXPORT halfwatchTargets FILE_SET HEADERS)
if(TARGET halfwatch_cli)
  set_target_properties(halfwatch_cli PROPERTIES
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${torch_rpath}")
  set_target_properties(halfwatch_preload PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS halfwatch_cli halfwatch_preload)
endif()

install(EXPORT halfwatchTargets NAMESPACE halfwatch:: DESTINATION "${package_dir}")
configure_package_config_file(cmake/halfwatchConfig.cmake.in halfwatchConfig.cmake
  INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(halfwatchConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/FindLibTorch.cmake "${PROJECT_BINARY_DIR}/halfwatchConfig.cmake"
  "${PROJECT_BINARY_DIR}/halfwatchConfigVersion.cmake" DESTINATION "${package_dir}")
