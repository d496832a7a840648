# A copy of a library goes with its licence, where the package manager can tell that.
function(meshard_bundle_licence file)
  execute_process(COMMAND dpkg-query --search ${file} OUTPUT_VARIABLE package ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" package "${package}")
  if(package AND EXISTS /usr/share/doc/${package}/copyright)
    file(REAL_PATH /usr/share/doc/${package}/copyright licence)
    install(FILES ${licence} RENAME ${package}
      DESTINATION ${CMAKE_INSTALL_DOCDIR}/licences COMPONENT bundled)
  endif()
endfunction()

# Installs copies of those of the files that are shared libraries, so that a consumer needs no
# package of them. Sets `result` to where each file then lies: under <libdir>, or where it was.
function(meshard_bundle result)
  set(places "")
  foreach(file IN LISTS ARGN)
    execute_process(COMMAND ${CMAKE_OBJDUMP} --private-headers ${file}
      OUTPUT_VARIABLE headers ERROR_QUIET)
    # Copies of the C and compiler runtimes would clash with the consumer's.
    if(MESHARD_BUNDLE AND headers MATCHES "SONAME +(lib(fmt|hwy|openblas|xxhash)[^\n]*)")
      file(REAL_PATH ${file} file)
      install(FILES ${file} RENAME ${CMAKE_MATCH_1}
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/meshard COMPONENT bundled)
      meshard_bundle_licence(${file})
      set(file <libdir>/meshard/${CMAKE_MATCH_1})
    endif()
    list(APPEND places ${file})
  endforeach()
  set(${result} ${places} PARENT_SCOPE)
endfunction()

# The same for all that the library links, but MPI.
function(meshard_needed_libraries result)
  get_target_property(fmt_file fmt::fmt LOCATION)
  get_target_property(hwy_file hwy::hwy LOCATION)
  meshard_bundle(places ${fmt_file} ${hwy_file} ${xxHash_LINK_LIBRARIES})
  # Most MPIs load hwloc too, and a second copy with the same name would replace theirs.
  list(APPEND places ${hwloc_LINK_LIBRARIES})
  if(MESHARD_WITH_CUDA)
    list(APPEND places ${CUDA_cudart_static_LIBRARY} ${NCCL_LIBRARY} -ldl -lrt)
  endif()
  set(${result} ${places} -pthread PARENT_SCOPE)
endfunction()
