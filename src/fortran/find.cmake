# Finds a Fortran compiler with mpi_f08 and C descriptors, and sets MESHARD_WITH_FORTRAN.

set(MESHARD_WITH_FORTRAN OFF)
if(NOT MESHARD_FORTRAN)
  return()
endif()
if(MESHARD_FORTRAN STREQUAL "AUTO" AND NOT PROJECT_IS_TOP_LEVEL AND NOT CMAKE_Fortran_COMPILER_LOADED)
  return()
endif()

set(lack "")
include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
  enable_language(Fortran)
  find_package(MPI 3.1 QUIET COMPONENTS Fortran)
  get_filename_component(beside_compiler ${CMAKE_Fortran_COMPILER} DIRECTORY)
  find_file(MESHARD_FORTRAN_BINDING ISO_Fortran_binding.h NO_DEFAULT_PATH
    HINTS ${CMAKE_Fortran_IMPLICIT_LINK_DIRECTORIES} ${CMAKE_Fortran_IMPLICIT_INCLUDE_DIRECTORIES}
      ${beside_compiler}/..
    PATH_SUFFIXES include include/flang)
endif()
if(NOT CMAKE_Fortran_COMPILER)
  set(lack "no Fortran compiler was found (set FC)")
elseif(NOT MPI_Fortran_FOUND OR NOT MPI_Fortran_HAVE_F08_MODULE)
  set(lack "MPI has no mpi_f08 for this Fortran compiler")
elseif(NOT MESHARD_FORTRAN_BINDING)
  set(lack "the compiler's ISO_Fortran_binding.h was not found (set MESHARD_FORTRAN_BINDING)")
endif()

if(NOT lack)
  set(MESHARD_WITH_FORTRAN ON)
elseif(MESHARD_FORTRAN STREQUAL "AUTO")
  message(NOTICE "The Fortran module is left out, because ${lack}.")
else()
  message(FATAL_ERROR "MESHARD_FORTRAN is on, but ${lack}.")
endif()
