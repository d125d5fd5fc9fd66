# cmake --install, and a .deb from cpack. The layers are installed as one shared library, so a
# project that uses it needs only Abseil's headers.

include(CMakePackageConfigHelpers)

set(public_layers base device group manager sampler wrappers)
list(TRANSFORM public_layers REPLACE ".+" "$<TARGET_OBJECTS:stayline_\\0>")
add_library(stayline_shared SHARED ${public_layers})
target_link_libraries(stayline_shared PUBLIC absl::status absl::statusor absl::time PRIVATE stayline)
target_link_options(stayline_shared PRIVATE LINKER:--as-needed)
target_compile_features(stayline_shared INTERFACE cxx_std_20)
# No ABI is promised, so each version has a name of its own.
set_target_properties(stayline_shared PROPERTIES
  OUTPUT_NAME stayline EXPORT_NAME stayline SOVERSION ${PROJECT_VERSION} LINKER_LANGUAGE CXX)

set(installed stayline_shared stayline-baby stayline-cli stayline-lighthouse)
set_target_properties(${installed} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS stayline_shared EXPORT stayline INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS stayline-baby stayline-cli stayline-lighthouse)
install(DIRECTORY src/include/stayline TYPE INCLUDE)
install(FILES deploy/systemd/stayline-lighthouse.service DESTINATION lib/systemd/system)
install(DIRECTORY deploy docs TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/stayline)
write_basic_package_version_file(stayline-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT stayline NAMESPACE stayline:: FILE stayline-targets.cmake DESTINATION ${package_folder})
install(FILES cmake/stayline-config.cmake ${PROJECT_BINARY_DIR}/stayline-config-version.cmake
        DESTINATION ${package_folder})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Stayline project")
set(CPACK_PACKAGE_DESCRIPTION "The C++ library, the lighthouse and the stayline command.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libabsl-dev)
include(CPack)
