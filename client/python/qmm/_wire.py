"""The protocol's messages, and their conversion to and from this package's types.

The classes are built from a descriptor, not from generated code, which would tie users to one
release of protobuf. They live in a pool of their own, so a program may also generate its own.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from qmm._types import (
    FeedForwardLayer,
    PluginInfo,
    QuantizedTensor,
    QuantizeOptions,
    ServerInfo,
    WeightsInfo,
)

Message = Any

SERVICE = "qmm.v1.QuantizedMatmul"
DENSE = "bf16"  # the format of unquantized activations

_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(
    descriptor_pb2.FileDescriptorSet.FromString(
        (resources.files("qmm") / "qmm.desc").read_bytes()
    ).file[0]
)


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"qmm.v1.{name}"))


class Names:
    """An enumeration whose values are written in lower case and without their prefix."""

    def __init__(self, enum: str, prefix: str):
        self._what = prefix.lower().replace("_", " ")
        values = _POOL.FindEnumTypeByName(f"qmm.v1.{enum}").values
        self._names: dict[int, str] = {
            value.number: value.name[len(prefix) + 1 :].lower() for value in values if value.number
        }
        self._numbers = {name: number for number, name in self._names.items()}

    def name(self, number: int) -> str:
        return self._names.get(number, str(number))

    def number(self, name: str) -> int:
        number = self._numbers.get(str(name).lower().replace("-", "_"))
        if number is None:
            raise ValueError(f"unknown {self._what} {name!r}; expected {', '.join(self._numbers)}")
        return number

    def canonical(self, name: str) -> str:
        return self._names[self.number(name)]


ACTIVATIONS = Names("Activation", "ACTIVATION")
DTYPES = Names("DataType", "DATA_TYPE")
FORMATS = Names("Format", "FORMAT")
GATE_PACKINGS = Names("GatePacking", "GATE_PACKING")
MX_SCALE_RULES = Names("MxScaleRule", "MX_SCALE_RULE")
PRIORITIES = Names("Priority", "PRIORITY")
REGION_KINDS = Names("RegionKind", "REGION_KIND")
SCALE_LAYOUTS = Names("ScaleLayout", "SCALE_LAYOUT")

_OPTIONAL_LAYER_FIELDS = ("gate", "gate_packing", "alpha", "limit")
_OPTIONAL_FIELDS = ("static_scale", "amax_limit", "stochastic_seed")


def text(value: object, what: str) -> str:
    """Checks a string here, because protobuf's own error does not say which field it means."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value


def write_options(message: Message, options: str | QuantizeOptions) -> None:
    """Leaves the message absent for plain BF16."""
    if not isinstance(options, QuantizeOptions):
        options = QuantizeOptions(text(options, "a format"))
    if options.format.lower() != DENSE:
        message.format = FORMATS.number(options.format)
    if options.mx_scale_rule is not None:
        message.mx_scale_rule = MX_SCALE_RULES.number(options.mx_scale_rule)
    for field in _OPTIONAL_FIELDS:
        if (value := getattr(options, field)) is not None:
            setattr(message, field, value)


def write_layer(message: Message, layer: FeedForwardLayer) -> None:
    if not isinstance(layer, FeedForwardLayer):
        raise TypeError(f"layer must be a FeedForwardLayer, not {type(layer).__name__}")
    enumerations = {"activation": ACTIVATIONS, "gate_packing": GATE_PACKINGS}
    for field, value in vars(layer).items():
        if value is None and field in _OPTIONAL_LAYER_FIELDS:
            continue
        try:
            setattr(
                message,
                field,
                enumerations[field].number(value) if field in enumerations else value,
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"the layer's {field}: {error}") from None


def _format_name(number: int) -> str:
    return FORMATS.name(number) if number else DENSE


def read_options(message: Message) -> QuantizeOptions:
    return QuantizeOptions(
        _format_name(message.format),
        mx_scale_rule=MX_SCALE_RULES.name(message.mx_scale_rule) if message.mx_scale_rule else None,
        **{field: getattr(message, field) for field in _OPTIONAL_FIELDS if message.HasField(field)},
    )


def read_quantized(reply: Message, codes: Any, scales: Any) -> QuantizedTensor[Any]:
    """From a QuantizeResponse, and the arrays that were read from its buffers."""
    q = reply.quantized
    return QuantizedTensor(
        FORMATS.name(q.format),
        tuple(q.shape),
        codes,
        scales,
        q.global_scale if q.HasField("global_scale") else None,
        SCALE_LAYOUTS.name(q.scale_layout) if q.scale_layout else "row_major",
        reply.amax,
        reply.non_finite_count,
    )


def read_weights_info(message: Message) -> WeightsInfo:
    return WeightsInfo(
        name=message.name,
        format=FORMATS.name(message.format),
        shape=tuple(message.shape),
        device_bytes=message.device_bytes,
        digest=message.digest,
        activations=read_options(message.activations),
        has_bias=message.has_bias,
        calls=message.calls,
        idle_seconds=message.idle_seconds if message.HasField("idle_seconds") else None,
    )


def read_server_info(message: Message) -> ServerInfo:
    limits = message.limits
    return ServerInfo(
        version=message.version,
        backend=message.backend,
        device=message.device,
        formats=tuple(map(FORMATS.name, message.formats)),
        format_pairs=tuple(
            (_format_name(pair.activations), _format_name(pair.weights))
            for pair in message.format_pairs
        ),
        plugins=tuple(
            PluginInfo(each.name, each.version, tuple(each.backends), tuple(each.operations))
            for each in message.plugins
        ),
        operations=tuple(message.operations),
        limits={field.name: getattr(limits, field.name) for field in limits.DESCRIPTOR.fields},
        free_device_bytes=message.free_device_bytes,
        resident_bytes=message.resident_bytes,
        shared_memory=REGION_KINDS.number("host") in message.region_kinds,
        device_memory=REGION_KINDS.number("device") in message.region_kinds,
        matrix_cores=message.matrix_cores,
    )
