"""Writes one attention block in many spellings, as ONNX text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.case import Arrays
from tests.e2e.harness import normal, save_model

HEADS, SIZE = 4, 8
WIDTH = HEADS * SIZE

SCALES = {
    "scores": "raw = MatMul(qr, kt) scores = Mul(raw, scale)",
    "query": "qs = Mul(scale, qr) scores = MatMul(qs, kt)",
    "both": "root = Sqrt(scale) qs = Mul(qr, root) ks = Mul(kt, root) scores = MatMul(qs, ks)",
    "capped": "raw = MatMul(qr, kt) small = Div(raw, two) bent = Tanh(small) scores = Mul(bent, two)",
    "3-D": """q3 = Reshape(qr, rows_shape) k3 = Reshape(kt, columns_shape) raw = MatMul(q3, k3)
              small = Mul(raw, scale) scores = Reshape(small, scores_shape)""",
}
SEEN = "early = LessOrEqual(keys, queries) seen = And(early, real)"
MASKS = {
    "none": "p = Softmax<axis = 3>(scores)",
    "added": f"{SEEN} bias = Where(seen, zero, lowest) m = Add(scores, bias) p = Softmax<axis = 3>(m)",
    "where": f"{SEEN} m = Where(seen, scores, lowest) p = Softmax<axis = 3>(m)",
    "guarded": f"""{SEEN} infinite = Log(zero) bias = Where(seen, zero, infinite) m = Add(bias, scores)
                   g = Softmax<axis = 3>(m) bad = IsNaN(g) p = Where(bad, zero, g)""",
    "padding": "m = Where(real, scores, lowest) p = Softmax<axis = 3>(m)",
    "window": f"""{SEEN} edge = Sub(queries, i3) near = Greater(keys, edge) all = And(seen, near)
                  bias = Where(all, zero, lowest) m = Add(scores, bias) p = Softmax<axis = 3>(m)""",
    "almost causal": """next = Add(queries, i1) early = LessOrEqual(keys, next) seen = And(early, real)
                        m = Where(seen, scores, lowest) p = Softmax<axis = 3>(m)""",
    "alibi": f"""{SEEN} at = Cast<to = 1>(keys) slanted = Mul(slopes, at) biased = Add(scores, slanted)
                 m = Where(seen, biased, lowest) p = Softmax<axis = 3>(m)""",
}
ROTATIONS = {
    "none": "Xr = Identity(Xh)",
    "halves": """Xa, Xb = Split<axis = 3>(Xh, four_four) Xn = Neg(Xb) Xt = Concat<axis = 3>(Xn, Xa)
                 Xc = Mul(Xh, cos2) Xs = Mul(sin2, Xt) Xr = Add(Xs, Xc)""",
    "neighbours": """Xa = Slice(Xh, n0, n8, n3, n2) Xb = Slice(Xh, n1, n8, n3, n2)
                     Xac = Mul(Xa, cos) Xbs = Mul(Xb, sin) Xbc = Mul(cos, Xb) Xas = Mul(Xa, sin)
                     Xe = Sub(Xac, Xbs) Xo = Add(Xas, Xbc) Xe5 = Unsqueeze(Xe, n4) Xo5 = Unsqueeze(Xo, n4)
                     Xj = Concat<axis = 4>(Xe5, Xo5) Xr = Reshape(Xj, join_pairs)""",
    "partial": """Xa, Xb, Xrest = Split<axis = 3>(Xh, two_two_four)
                  Xcos = Slice(cos, n0, n2, n3) Xsin = Slice(sin, n0, n2, n3)
                  Xac = Mul(Xa, Xcos) Xbs = Mul(Xb, Xsin) Xbc = Mul(Xb, Xcos) Xas = Mul(Xa, Xsin)
                  Xe = Sub(Xac, Xbs) Xo = Add(Xbc, Xas)
                  Xj = Concat<axis = 3>(Xe, Xo) Xr = Concat<axis = 3>(Xj, Xrest)""",
}


@dataclass(frozen=True)
class Block:
    key_heads: int = HEADS
    cache: bool = True
    scale: str = "scores"
    mask: str = "added"
    rotation: str = "none"
    merge: str = "0, 2, 1, 3"
    opset: int = 17

    def save(self, folder: Path) -> Path:
        key_width = self.key_heads * SIZE
        weights = {name: normal(WIDTH, key_width, seed=ord(name[1])) / 5 for name in ("wk", "wv")}
        weights |= {"wq": normal(WIDTH, WIDTH) / 5, "bq": normal(WIDTH), "head": normal(WIDTH, 6) / 5}
        weights |= {"slopes": normal(HEADS, 1, 1) / 4, "frequencies": normal(SIZE // 2)}
        weights |= {f"i{n}": np.array(n) for n in range(4)} | {f"n{n}": np.array([n]) for n in range(9)}
        return save_model(folder, self._text(), weights)

    def feed(self, batch: int, new: int, past: int = 0, padding: slice = slice(0)) -> Arrays:
        """`padding` selects the masked tokens of the last row."""
        past = past if self.cache else 0
        mask = np.ones((batch, past + new), np.int64)
        mask[-1, padding] = 0
        feed = {"x": normal(batch, new, WIDTH), "mask": mask}
        for name in ("past_k", "past_v") if self.cache else ():
            feed[name] = normal(batch, self.key_heads, past, SIZE, seed=ord(name[-1]))
        return feed

    def _project(self, name: str, heads: int) -> str:
        bias = "qp = MatMul(x, wq) q = Add(qp, bq)" if name == "q" else f"{name} = MatMul(x, w{name})"
        rotation = ROTATIONS["none" if name == "v" else self.rotation].replace("X", name)
        return f"""{bias} {name}_shape = Constant<value_ints = [0, 0, {heads}, {SIZE}]>()
            {name}4 = Reshape({name}, {name}_shape) {name}h = Transpose<perm = [0, 2, 1, 3]>({name}4) {rotation}"""

    def _extend(self, name: str) -> str:
        update = f"Concat<axis = 2>(past_{name}, {name}r)" if self.cache else f"Identity({name}r)"
        return f"""all_{name} = {update} {name}5 = Unsqueeze(all_{name}, n2) {name}_copies = Expand({name}5, copies)
            {name}_heads = Reshape({name}_copies, heads_shape)"""

    def _text(self) -> str:
        def cached(prefix: str, length: str) -> str:
            values = (f", float[B,{self.key_heads},{length},{SIZE}] {prefix}_{name}" for name in "kv")
            return "".join(values) if self.cache else ""

        past = "past_shape = Shape(past_k) past = Gather(past_shape, i2)" if self.cache else "past = Identity(i0)"
        return f"""<ir_version: {11 if self.opset > 22 else 8}, opset_import: ["" : {self.opset}]>
        block (float[B,S,{WIDTH}] x, int64[B,T] mask{cached("past", "P")}) => (float[B,S,6] logits{cached("all", "L")})
        <float scale = {{0.3}}, float zero = {{0}}, float two = {{2}}, float lowest = {{-3.4028234e38}},
         int64[2] four_four = {{4, 4}}, int64[3] two_two_four = {{2, 2, 4}}, int64[2] axes12 = {{1, 2}},
         int64[4] join_pairs = {{0, 0, 0, {SIZE}}}, int64[5] copies = {{1, 1, {HEADS // self.key_heads}, 1, 1}}> {{
          shape = Shape(x) added = Gather(shape, i1) {past} total = Add(past, added)
          b = Gather(shape, n0) s = Gather(shape, n1) t = Unsqueeze(total, n0) bh = Mul(b, n{HEADS})
          heads_shape = Concat<axis = 0>(b, n{HEADS}, t, n8) scores_shape = Concat<axis = 0>(b, n{HEADS}, s, t)
          rows_shape = Concat<axis = 0>(bh, s, n8) columns_shape = Concat<axis = 0>(bh, n8, t)
          keys = Range(i0, total, i1) positions = Range(past, total, i1) queries = Unsqueeze(positions, n1)
          flags = Cast<to = 9>(mask) real = Unsqueeze(flags, axes12)
          places = Cast<to = 1>(queries) angles = Mul(places, frequencies) axes01 = Constant<value_ints = [0, 1]>()
          angles4 = Unsqueeze(angles, axes01) cos = Cos(angles4) sin = Sin(angles4)
          cos2 = Concat<axis = 3>(cos, cos) sin2 = Concat<axis = 3>(sin, sin)
          {self._project("q", HEADS)} {self._project("k", self.key_heads)} {self._project("v", self.key_heads)}
          {self._extend("k")} {self._extend("v")}
          kt_ = Transpose<perm = [0, 1, 3, 2]>(k_heads) {SCALES[self.scale].replace("kt", "kt_")} {MASKS[self.mask]}
          o = MatMul(p, v_heads) ot = Transpose<perm = [{self.merge}]>(o) merged = Reshape(ot, shape)
          logits = MatMul(merged, head)
        }}"""
