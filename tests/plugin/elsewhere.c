/* A library that a test plugin needs, in a folder where the dynamic loader does not look. */

void qmm_test_function_from_elsewhere(void) {}
