# A .deb depends on the distribution's libraries instead of carrying copies.
if(CPACK_GENERATOR STREQUAL DEB)
  list(TRANSFORM CPACK_INSTALL_CMAKE_PROJECTS REPLACE "^ALL$" meshard)
endif()
