find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_path(QMM_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# Batching, memory and weights. It knows neither protobuf nor gRPC.
qmm_library(qmm_server_core
  SOURCES core/batch_queue.cc core/engine.cc core/errors.cc core/launch.cc
          core/regions.cc core/scheduler.cc core/staging_pool.cc core/weights.cc
  DEPS qmm_backend_interface qmm_copy_crew qmm_host qmm_reference absl::cord Threads::Threads)
target_include_directories(qmm_server_core SYSTEM PRIVATE ${QMM_XXHASH_INCLUDE_DIR})

qmm_library(qmm_server_telemetry
  SOURCES telemetry/log.cc telemetry/telemetry.cc
  DEPS qmm_server_core qmm_build_info absl::time nlohmann_json::nlohmann_json prometheus-cpp::pull)

# From serialized requests to serialized replies. It knows protobuf, but not gRPC.
qmm_library(qmm_server_api
  SOURCES api/fields.cc api/gemm.cc api/layout.cc api/quantize.cc api/run_op.cc
          api/serve_compute.cc api/serve_control.cc api/tensors.cc api/upload.cc
  DEPS qmm_server_core qmm_server_telemetry qmm_plugin_loader qmm_wire)

qmm_library(qmm_server_tuning SOURCES edge/tuning.cc
  DEPS qmm_host qmm_pacing absl::synchronization gRPC::grpc++)

qmm_library(qmm_server_access SOURCES edge/access.cc DEPS qmm_server_core)

qmm_library(qmm_server_edge
  SOURCES edge/calls.cc edge/edge.cc edge/full_sockets.cc edge/handoff.cc edge/health.cc
          edge/live_calls.cc edge/stream_call.cc edge/upload_calls.cc
  DEPS qmm_server_access qmm_server_api qmm_server_tuning qmm_event_loop qmm_grpc
       gRPC::grpc++_reflection)

qmm_program(qmm-server
  SOURCES config.cc main.cc preload.cc server.cc telemetry/library_log.cc
  DEPS qmm_server_edge qmm_checkpoint absl::flags absl::flags_parse absl::flags_usage
       $<TARGET_NAME_IF_EXISTS:absl::log_initialize> $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
