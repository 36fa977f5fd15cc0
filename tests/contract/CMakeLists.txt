include(${CMAKE_CURRENT_SOURCE_DIR}/ContractTest.cmake)

qmm_contract_test(NAME contract_cpu FLAGS --backend=cpu)
set_tests_properties(contract_cpu PROPERTIES LABELS server)
