import numpy as np
import onnxruntime
from onnx import parser
from samples import assert_same

import jaxquant as jq


def test_dynamic_quantize_linear(backend):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        dynamic (float[N] x) => (uint8[N] y, float scale, uint8 zero_point) {
            y, scale, zero_point = DynamicQuantizeLinear(x)
        }""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rng = np.random.default_rng(0)
    for _ in range(200):
        x = np.float32(rng.normal(rng.normal(0, 2), 1, 300) * 10 ** rng.uniform(-6, 6))
        codes, scale, zero_point = session.run(None, {"x": x})
        q, params = jq.quantize_dynamic(x, np.uint8), jq.choose_params(x, np.uint8)
        assert_same(q.values, codes)
        for found in (q, params):
            assert (found.scale.item(), found.zero_point.item()) == (scale, zero_point)
