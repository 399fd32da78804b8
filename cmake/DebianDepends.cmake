# Run by cpack. The .deb depends on the program's libraries, but not on those of the GPU modules,
# which are loaded only on a machine with that vendor's driver.

if(CPACK_GENERATOR STREQUAL "DEB")
  set(folder ${CPACK_FIRN_PROGRAM}-depends)
  file(WRITE ${folder}/debian/control "")
  execute_process(COMMAND dpkg-shlibdeps -O ${CPACK_FIRN_PROGRAM} WORKING_DIRECTORY ${folder}
                  OUTPUT_VARIABLE found ERROR_VARIABLE complaints)
  if(NOT found MATCHES "shlibs:Depends=([^\n]+)")
    message(FATAL_ERROR "A .deb needs a build on the distribution's own libraries; "
                        "use cpack -G TGZ.\n${complaints}")
  endif()
  set(CPACK_DEBIAN_PACKAGE_DEPENDS ${CMAKE_MATCH_1})
  # Open MPI's library starts its ranks with programs from this package.
  if(found MATCHES "libopenmpi")
    string(APPEND CPACK_DEBIAN_PACKAGE_RECOMMENDS ", openmpi-bin")
  endif()
endif()
