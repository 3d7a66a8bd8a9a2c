"""Upgrades the fields of stored objects: in pickles, in exported programs and in saved files."""

from typing import Any

from jaxquant._graph.signature import Signature
from jaxquant._types.stored import UPGRADES, Stored
from jaxquant.ops.formats.packed import Label


class ResultKeys(Stored):
    """Release 0.2.0 stored the signature of a Model under this name."""

    @classmethod
    def _from_fields(cls, **fields: Any) -> Any:
        return Signature(fields["paths"] or (), fields.get("signature"))


def _model(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    return {"_signature": fields.pop("_result_keys", Signature())} | fields


def _layer(fields: dict[str, Any]) -> dict[str, Any]:
    options = dict(fields["options"])
    if "suits_xnnpack" in options:
        options["is_delegated"] = options.pop("suits_xnnpack")
        fields = fields | {"options": tuple(sorted(options.items()))}
    return {"target": "reference"} | fields


def _packed_weights(fields: dict[str, Any]) -> dict[str, Any]:
    added = {"block_size": None, "arrangement": None, "float_dtype": "float32"}
    label = Label(str(getattr(fields.get("scale"), "dtype", "unknown")))
    return {"format": "quad panels", "_scale_dtype": label} | added | fields


UPGRADES.update(Model=_model, Layer=_layer, PackedWeights=_packed_weights)
