# CMake 3.25 does not rebuild an object library when a module that it uses changes.
get_target_property(module_sources meshard-fortran SOURCES)
list(TRANSFORM module_sources PREPEND ${PROJECT_SOURCE_DIR}/src/fortran/)

# Makes test-NAME from a source, and test-NAME-simulated. The languages test runs them.
function(fortran_test name macro source)
  add_library(${name}-tests OBJECT ${source})
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS "${module_sources}")
  target_link_libraries(${name}-tests PRIVATE meshard-fortran)
  meshard_warnings(${name}-tests)
  meshard_test_program(test-${name} $<TARGET_OBJECTS:${name}-tests> meshard-fortran)
  meshard_test_runs(languages ${macro} test-${name})
  if(MESHARD_WITH_CUDA)
    meshard_test_program(test-${name}-simulated $<TARGET_OBJECTS:${name}-tests>
      $<TARGET_OBJECTS:meshard-fortran> meshard-simulated MPI::MPI_Fortran)
    meshard_test_runs(languages SIMULATED_${macro} test-${name}-simulated)
  endif()
endfunction()

fortran_test(fortran FORTRAN_TEST module_test.f90)
fortran_test(fortran-requests FORTRAN_REQUESTS_TEST requests_test.f90)
fortran_test(fortran-simulation FORTRAN_SIMULATION_TEST simulation_test.f90)
fortran_test(fortran-variants FORTRAN_VARIANTS_TEST variants_test.f90)
meshard_test_runs(languages HEAT meshard-heat)
