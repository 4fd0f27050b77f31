# lockstep_embed(target file) lets the target's sources include the text of `file` as one string
# literal: #include "<name of file>.inc". A change to the file configures the build again.
function(lockstep_embed target file)
  get_filename_component(name ${file} NAME)
  file(READ ${file} text)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/embedded)
  file(CONFIGURE OUTPUT ${folder}/${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
