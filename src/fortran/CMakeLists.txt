# A copy, because the folder of the original holds a C compiler's own headers too.
configure_file(${MESHARD_FORTRAN_BINDING} binding/ISO_Fortran_binding.h COPYONLY)

get_target_property(kind meshard TYPE)
string(REPLACE _LIBRARY "" kind ${kind})
add_library(meshard-fortran ${kind}
  arguments.f90 c_api.f90 c_async_api.f90 c_collectives_api.f90 c_nonblocking_api.f90 calls.f90
  checkpoints.f90 descriptors.c ghosts.f90 group_base.f90 groups.f90 halos.f90 meshard.f90
  meshes.f90 messages.f90 nonblocking.f90 nonblocking_reductions.f90 redistributions.f90
  reducing.f90 reductions.f90 requests.f90 statistics.f90 streams.f90 tensors.f90 views.f90)
# Otherwise gfortran allocates the list of handles in each run of a halo exchange.
set_source_files_properties(halos.f90 PROPERTIES
  COMPILE_OPTIONS $<$<Fortran_COMPILER_ID:GNU>:-fstack-arrays>)
set(modules ${CMAKE_CURRENT_BINARY_DIR}/modules)
file(MAKE_DIRECTORY ${modules})
set_target_properties(meshard-fortran PROPERTIES
  OUTPUT_NAME meshard_fortran EXPORT_NAME fortran POSITION_INDEPENDENT_CODE ON C_STANDARD 99
  Fortran_MODULE_DIRECTORY ${modules} VERSION ${PROJECT_VERSION}
  # A new optional argument breaks compiled programs, which must then fail to load.
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(meshard-fortran SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/binding)
target_include_directories(meshard-fortran INTERFACE $<BUILD_INTERFACE:${modules}>)
target_link_libraries(meshard-fortran PUBLIC meshard $<BUILD_INTERFACE:MPI::MPI_Fortran>)
meshard_warnings(meshard-fortran)
add_library(meshard::fortran ALIAS meshard-fortran)
