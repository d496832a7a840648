# A prefix that can be moved: every path in it is relative to the file that holds it.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(${CMAKE_CURRENT_LIST_DIR}/needed_libraries.cmake)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME meshard)
set(generated ${PROJECT_BINARY_DIR}/package)

# MPI and NCCL stay where they were found.
function(meshard_set_rpath target folder)
  file(RELATIVE_PATH to_libraries ${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
    INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/${to_libraries}/meshard")
endfunction()

function(meshard_install_library target)
  meshard_set_rpath(${target} ${CMAKE_INSTALL_FULL_LIBDIR})
  install(TARGETS ${target} EXPORT meshard-targets INCLUDES DESTINATION ${ARGN})
  file(RELATIVE_PATH to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${target}.pc.in ${generated}/${target}.pc @ONLY)
  install(FILES ${generated}/${target}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

meshard_needed_libraries(needed)
set(static_flags "")
if(MESHARD_STATIC)
  list(TRANSFORM needed REPLACE "^<libdir>" "$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}"
    OUTPUT_VARIABLE for_cmake)
  list(TRANSFORM for_cmake REPLACE ".+" "$<INSTALL_INTERFACE:\\0>")
  target_link_libraries(meshard INTERFACE ${for_cmake})
  list(TRANSFORM needed REPLACE "^<libdir>" "\${libdir}")
  list(JOIN needed " " static_flags)
  string(APPEND static_flags " -Wl,-rpath,\${libdir}/meshard -lstdc++ -lm")
endif()

meshard_install_library(meshard ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/meshard TYPE INCLUDE PATTERN .clang-tidy EXCLUDE)
if(TARGET meshard-fortran)
  set(modules ${CMAKE_INSTALL_INCLUDEDIR}/meshard/fortran)
  meshard_install_library(meshard-fortran ${modules})
  install(DIRECTORY $<TARGET_PROPERTY:meshard-fortran,Fortran_MODULE_DIRECTORY>/
    DESTINATION ${modules})
endif()

foreach(program IN ITEMS meshard-tool meshard-bench meshard-gpt2)
  if(TARGET ${program})
    meshard_set_rpath(${program} ${CMAKE_INSTALL_FULL_BINDIR})
    install(TARGETS ${program})
  endif()
endforeach()
if(TARGET meshard-gpt2)
  pkg_check_modules(OpenBLAS REQUIRED openblas)
  meshard_bundle(unused ${OpenBLAS_LINK_LIBRARIES})
endif()
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)

configure_file(${CMAKE_CURRENT_LIST_DIR}/meshard-config.cmake.in
  ${generated}/meshard-config.cmake @ONLY)
write_basic_package_version_file(${generated}/meshard-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/meshard-config.cmake ${generated}/meshard-config-version.cmake
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/meshard)
install(EXPORT meshard-targets NAMESPACE meshard:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/meshard)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ DEB)
  set(CPACK_PACKAGE_CONTACT "The meshard project")
  set(CPACK_PACKAGE_FILE_NAME meshard-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "mpi-default-bin, mpi-default-dev")
  if(NOT MESHARD_STATIC)
    set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/cpack_options.cmake)
  endif()
  include(CPack)
endif()
