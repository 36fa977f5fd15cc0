qmm_test(formats_test
  SOURCES codec_test.cc format_test.cc quotient_test.cc
  DEPS qmm_formats)
# It tries every mantissa.
set_source_files_properties(quotient_test.cc PROPERTIES COMPILE_OPTIONS -O2)
