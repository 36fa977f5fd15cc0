# The layouts of real checkpoints are tested end to end, in tests/client/cli.
qmm_test(checkpoint_test SOURCES files_test.cc fuzz_test.cc DEPS qmm_checkpoint)
