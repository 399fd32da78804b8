# Run as a script: writes OUTPUT, a C file with each file that matches PATTERN as PREFIX_NAME, and
# PREFIXs, their names and texts in pairs up to a NULL.

file(GLOB sources ${PATTERN})
set(code "")
set(pairs "")
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  string(MAKE_C_IDENTIFIER "${PREFIX}_${name}" id)
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  string(APPEND code "const char ${id}[] = {${bytes}0};\n")
  string(APPEND pairs "{\"${name}\", ${id}}, ")
endforeach()
file(WRITE ${OUTPUT} "${code}const char *const ${PREFIX}s[][2] = {${pairs}{0}};\n")
