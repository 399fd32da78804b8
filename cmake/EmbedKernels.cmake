# Run as a script: writes OUTPUT, a C file with each kernel file in FOLDER as kernel_text_NAME.

file(GLOB sources ${FOLDER}/*.cl)
set(code "")
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND code "const char kernel_text_${name}[] = {${bytes}0};\n")
endforeach()
file(WRITE ${OUTPUT} "${code}")
