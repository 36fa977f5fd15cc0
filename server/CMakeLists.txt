find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_path(QMM_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# Weights, memory, plans and batching. It knows neither protobuf nor gRPC.
qmm_library(qmm_server_core
  SOURCES base/errors.cc base/executor.cc engine/batch_queue.cc engine/engine.cc engine/launch.cc
          engine/lockstep.cc engine/regulars.cc engine/scheduler.cc engine/walks.cc
          plan/placement.cc plan/plan.cc store/buffer_pool.cc store/layers.cc
          store/regions.cc store/weights.cc store/weights_input.cc
  DEPS qmm_base qmm_plugin_loader qmm_reference absl::cord OpenSSL::Crypto Threads::Threads)
target_include_directories(qmm_server_core SYSTEM PRIVATE ${QMM_XXHASH_INCLUDE_DIR})

qmm_library(qmm_server_telemetry
  SOURCES telemetry/log.cc telemetry/telemetry.cc
  DEPS qmm_server_core qmm_address qmm_build_info absl::time nlohmann_json::nlohmann_json
       prometheus-cpp::pull)

# From serialized requests to serialized replies. It knows protobuf, but not gRPC.
qmm_library(qmm_server_api
  SOURCES api/decoder.cc api/feed_forward.cc api/fields.cc api/gemm.cc api/prepared_call.cc
          api/quantize.cc api/run_op.cc api/serve_compute.cc api/serve_control.cc api/tensors.cc
          api/upload.cc
  DEPS qmm_server_core qmm_server_telemetry qmm_codec)

qmm_library(qmm_server_channel SOURCES channel/channel.cc channel/channel_table.cc
  DEPS qmm_server_api)

qmm_library(qmm_server_tuning SOURCES grpc/tuning.cc
  DEPS qmm_base absl::synchronization gRPC::grpc++)

qmm_library(qmm_server_access SOURCES grpc/access.cc DEPS qmm_server_core)

set(health ${CMAKE_CURRENT_BINARY_DIR}/health)
add_custom_command(
  OUTPUT ${health}.pb.h ${health}.pb.cc ${health}.grpc.pb.h ${health}.grpc.pb.cc
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}/grpc
          --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> health.proto
  DEPENDS grpc/health.proto)
set_source_files_properties(${health}.pb.cc ${health}.grpc.pb.cc PROPERTIES COMPILE_OPTIONS "-O1;-w")

qmm_library(qmm_server_grpc
  SOURCES grpc/grpc_server.cc grpc/handoff.cc grpc/health.cc grpc/live_rpcs.cc grpc/service.cc
          grpc/socket_watch.cc grpc/stream_rpc.cc grpc/upload_rpcs.cc ${health}.pb.cc
          ${health}.grpc.pb.cc
  DEPS qmm_server_access qmm_server_api qmm_server_tuning qmm_event_loop qmm_grpc
       gRPC::grpc++_reflection)
target_include_directories(qmm_server_grpc SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

qmm_program(qmm-server
  SOURCES config.cc main.cc preload.cc server.cc telemetry/library_log.cc
  DEPS qmm_server_channel qmm_server_grpc qmm_checkpoint qmm_command_line
       $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
# It runs once, but at -O0 the linker could pick its copies of inline functions for the whole
# program. Abseil's flags use a fence, of which GCC warns under ThreadSanitizer.
set_source_files_properties(config.cc PROPERTIES
  COMPILE_OPTIONS "-O1;$<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>")
