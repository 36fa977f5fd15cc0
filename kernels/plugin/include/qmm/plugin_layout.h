/* Pins the layout of <qmm/plugin.h>, so that neither an edit nor a compiler flag can move a field
 * unnoticed. C99 has no static_assert: an array of negative size does its job. */
#ifndef QMM_PLUGIN_LAYOUT_H_
#define QMM_PLUGIN_LAYOUT_H_

#define QMM_PIN(type, field, offset) \
  typedef char qmm_offset_of_##type##_##field[offsetof(type, field) == (offset) ? 1 : -1]
#define QMM_PIN_SIZE(type, size) typedef char qmm_size_of_##type[sizeof(type) == (size) ? 1 : -1]

QMM_PIN_SIZE(QmmError, 16);
QMM_PIN(QmmError, capacity, 8);

QMM_PIN_SIZE(QmmArgs, 24);
QMM_PIN(QmmArgs, keys, 8);
QMM_PIN(QmmArgs, values, 16);

QMM_PIN_SIZE(QmmBuffer, 16);
QMM_PIN(QmmBuffer, memory, 8);

QMM_PIN_SIZE(QmmMatrix, 64);
QMM_PIN(QmmMatrix, dtype, 4);
QMM_PIN(QmmMatrix, rows, 8);
QMM_PIN(QmmMatrix, cols, 16);
QMM_PIN(QmmMatrix, values, 24);
QMM_PIN(QmmMatrix, scales, 40);
QMM_PIN(QmmMatrix, global_scale, 56);

QMM_PIN(QmmQuantizeOptions, format, 8);
QMM_PIN(QmmQuantizeOptions, mx_scale_rule, 12);
QMM_PIN(QmmQuantizeOptions, static_scale, 16);
QMM_PIN(QmmQuantizeOptions, amax_limit, 20);
QMM_PIN(QmmQuantizeOptions, stochastic, 24);
QMM_PIN(QmmQuantizeOptions, stochastic_seed, 32);

QMM_PIN_SIZE(QmmQuantizeStats, 16);
QMM_PIN(QmmQuantizeStats, global_scale, 4);
QMM_PIN(QmmQuantizeStats, non_finite_count, 8);

QMM_PIN(QmmQuantizeSegment, input, 8);
QMM_PIN(QmmQuantizeSegment, options, 72);
QMM_PIN(QmmQuantizeSegment, output, 80);
QMM_PIN(QmmQuantizeSegment, stats, 144);

QMM_PIN(QmmGemmSegment, a, 8);
QMM_PIN(QmmGemmSegment, quantize, 72);
QMM_PIN(QmmGemmSegment, bias, 80);
QMM_PIN(QmmGemmSegment, output, 88);

QMM_PIN(QmmGemmBatch, weights, 8);
QMM_PIN(QmmGemmBatch, segments, 16);
QMM_PIN(QmmGemmBatch, segment_count, 24);
QMM_PIN(QmmGemmBatch, same_activations, 32);

QMM_PIN(QmmWeightsSource, matrix, 8);
QMM_PIN(QmmWeightsSource, bias, 72);
QMM_PIN(QmmWeightsSource, transient, 80);

QMM_PIN_SIZE(QmmFormatPair, 8);
QMM_PIN(QmmFormatPair, weights, 4);

QMM_PIN_SIZE(QmmExpertMatrix, 16);
QMM_PIN(QmmExpertMatrix, activations, 8);

QMM_PIN_SIZE(QmmExpert, 48);
QMM_PIN(QmmExpert, up, 16);
QMM_PIN(QmmExpert, down, 32);

QMM_PIN(QmmLayerSource, activation, 8);
QMM_PIN(QmmLayerSource, gate_packing, 12);
QMM_PIN(QmmLayerSource, alpha, 16);
QMM_PIN(QmmLayerSource, limit, 20);
QMM_PIN(QmmLayerSource, up_offset, 24);
QMM_PIN(QmmLayerSource, weight_inputs, 28);
QMM_PIN(QmmLayerSource, input_cols, 32);
QMM_PIN(QmmLayerSource, hidden_cols, 40);
QMM_PIN(QmmLayerSource, output_cols, 48);
QMM_PIN(QmmLayerSource, up_pair, 56);
QMM_PIN(QmmLayerSource, down_pair, 64);
QMM_PIN(QmmLayerSource, routed, 72);
QMM_PIN(QmmLayerSource, first_expert, 80);
QMM_PIN(QmmLayerSource, experts, 88);
QMM_PIN(QmmLayerSource, expert_count, 96);

QMM_PIN(QmmFeedForwardSegment, input, 8);
QMM_PIN(QmmFeedForwardSegment, expert_ids, 72);
QMM_PIN(QmmFeedForwardSegment, id_bytes, 88);
QMM_PIN(QmmFeedForwardSegment, routing_weights, 96);
QMM_PIN(QmmFeedForwardSegment, output, 160);

QMM_PIN(QmmFeedForwardBatch, layer, 8);
QMM_PIN(QmmFeedForwardBatch, segments, 16);
QMM_PIN(QmmFeedForwardBatch, segment_count, 24);

QMM_PIN(QmmScaleReordering, to, 8);
QMM_PIN(QmmScaleReordering, from, 24);
QMM_PIN(QmmScaleReordering, rows, 40);
QMM_PIN(QmmScaleReordering, cols, 48);
QMM_PIN(QmmScaleReordering, to_swizzled, 56);

QMM_PIN(QmmBackendInfo, device, 8);
QMM_PIN(QmmBackendInfo, kind, 16);
QMM_PIN(QmmBackendInfo, ordinal, 20);
QMM_PIN(QmmBackendInfo, streams, 24);
QMM_PIN(QmmBackendInfo, formats, 32);
QMM_PIN(QmmBackendInfo, format_count, 40);
QMM_PIN(QmmBackendInfo, pairs, 48);
QMM_PIN(QmmBackendInfo, pair_count, 56);

QMM_PIN(QmmBackendApi, name, 8);
QMM_PIN(QmmBackendApi, create, 16);
QMM_PIN(QmmBackendApi, destroy, 24);
QMM_PIN(QmmBackendApi, describe, 32);
QMM_PIN(QmmBackendApi, free_bytes, 40);
QMM_PIN(QmmBackendApi, allocate, 48);
QMM_PIN(QmmBackendApi, deallocate, 56);
QMM_PIN(QmmBackendApi, pin, 64);
QMM_PIN(QmmBackendApi, unpin, 72);
QMM_PIN(QmmBackendApi, export_device_memory, 80);
QMM_PIN(QmmBackendApi, create_stream, 88);
QMM_PIN(QmmBackendApi, destroy_stream, 96);
QMM_PIN(QmmBackendApi, native_stream, 104);
QMM_PIN(QmmBackendApi, synchronize, 112);
QMM_PIN(QmmBackendApi, copy, 120);
QMM_PIN(QmmBackendApi, quantize, 128);
QMM_PIN(QmmBackendApi, dequantize, 136);
QMM_PIN(QmmBackendApi, pack_weights, 144);
QMM_PIN(QmmBackendApi, destroy_weights, 152);
QMM_PIN(QmmBackendApi, gemm, 160);
QMM_PIN(QmmBackendApi, prepare_layer, 168);
QMM_PIN(QmmBackendApi, destroy_layer, 176);
QMM_PIN(QmmBackendApi, feed_forward, 184);
QMM_PIN(QmmBackendApi, reorder_scales, 192);
QMM_PIN(QmmBackendApi, scratch_bytes, 200);

QMM_PIN(QmmTensor, dtype, 8);
QMM_PIN(QmmTensor, rank, 12);
QMM_PIN(QmmTensor, shape, 16);
QMM_PIN(QmmTensor, values, 24);

QMM_PIN(QmmWeightsInfo, format, 8);
QMM_PIN(QmmWeightsInfo, has_bias, 12);
QMM_PIN(QmmWeightsInfo, rows, 16);
QMM_PIN(QmmWeightsInfo, cols, 24);
QMM_PIN(QmmWeightsInfo, activations, 32);

QMM_PIN(QmmOpCall, host, 8);
QMM_PIN(QmmOpCall, host_state, 16);
QMM_PIN(QmmOpCall, arguments, 24);
QMM_PIN(QmmOpCall, inputs, 32);
QMM_PIN(QmmOpCall, input_count, 40);
QMM_PIN(QmmOpCall, outputs, 48);
QMM_PIN(QmmOpCall, output_count, 56);
QMM_PIN(QmmOpCall, scratch, 64);
QMM_PIN(QmmOpCall, device_kind, 80);
QMM_PIN(QmmOpCall, device_ordinal, 84);
QMM_PIN(QmmOpCall, native_stream, 88);

QMM_PIN(QmmHostApi, find_weights, 8);
QMM_PIN(QmmHostApi, declare_output, 16);
QMM_PIN(QmmHostApi, reserve_scratch, 24);
QMM_PIN(QmmHostApi, check_live, 32);
QMM_PIN(QmmHostApi, quantize, 40);
QMM_PIN(QmmHostApi, dequantize, 48);
QMM_PIN(QmmHostApi, gemm, 56);

QMM_PIN(QmmOpApi, name, 8);
QMM_PIN(QmmOpApi, argument_keys, 16);
QMM_PIN(QmmOpApi, takes_device_memory, 24);
QMM_PIN(QmmOpApi, create, 32);
QMM_PIN(QmmOpApi, destroy, 40);
QMM_PIN(QmmOpApi, plan, 48);
QMM_PIN(QmmOpApi, run, 56);

QMM_PIN(QmmPluginInfo, abi_version, 8);
QMM_PIN(QmmPluginInfo, name, 16);
QMM_PIN(QmmPluginInfo, version, 24);
QMM_PIN(QmmPluginInfo, qmm_release, 32);
QMM_PIN(QmmPluginInfo, qmm_commit, 40);
QMM_PIN(QmmPluginInfo, argument_keys, 48);
QMM_PIN(QmmPluginInfo, backends, 56);
QMM_PIN(QmmPluginInfo, backend_count, 64);
QMM_PIN(QmmPluginInfo, ops, 72);
QMM_PIN(QmmPluginInfo, op_count, 80);

#undef QMM_PIN
#undef QMM_PIN_SIZE

#endif /* QMM_PLUGIN_LAYOUT_H_ */
