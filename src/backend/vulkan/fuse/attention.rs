//! Fuses attention with the products, biases, norms and rotations that lead to it.

use super::{CacheWrites, Fuser};
use crate::{
    DType,
    backend::vulkan::steps::{Attention, Finish, Fused, NewHeads, Preparation, Target},
    graph::{Attend, Heads, Norm, Op, Value},
};

impl Fuser<'_> {
    pub(super) fn attention(&self, mut attend: Attend, out: Value) -> Vec<Fused> {
        let Attend { q, k, v, heads, cache, .. } = attend;
        let mut steps = k.zip(v).and_then(|(k, v)| self.heads([q, k, v], heads, cache)).unwrap_or_default();
        if steps.is_empty() || self.cache_writes == CacheWrites::Separate {
            steps.extend(k.map(|k| Fused::Store { k, v, heads, cache }));
        }
        // Sinks and blocks take the binding that the angles would need.
        let has_room = attend.form.sinks.is_none() && attend.blocks.is_none();
        let absorbed = steps.last().filter(|_| has_room).and_then(|step| self.as_new_heads(step));
        if let Some((raw_q, _)) = absorbed {
            steps.pop();
            attend.q = raw_q;
        }
        steps.push(Fused::Attend(Attention { attend, new_heads: absorbed.map(|(_, new)| new), out }));
        steps
    }

    /// Takes queries, keys and values to where attention reads them: in the product if it can, and
    /// else in one step after it.
    fn heads(&self, [q, k, v]: [Value; 3], heads: Heads, cache: usize) -> Option<Vec<Fused>> {
        let ((unturned_q, rotation), (unturned_k, k_rotation)) = (self.private_rope(q)?, self.private_rope(k)?);
        if rotation != k_rotation || rotation.head_size != heads.size {
            return None;
        }
        let (raw, preparation) = self.prepared([unturned_q, unturned_k, v], heads.size);
        let targets = match self.cache_writes {
            CacheWrites::Fused => [Target::Value(q), Target::Keys, Target::Values],
            CacheWrites::Separate => [q, k, v].map(Target::Value),
        };
        let product = |targets: [Target; 3], rotation| {
            let [(x, to_q), (k_x, to_k), (v_x, to_v)] =
                [self.private_product(raw[0])?, self.private_product(raw[1])?, self.private_product(raw[2])?];
            let parts = [(to_q, targets[0]), (to_k, targets[1]), (to_v, targets[2])];
            ([k_x, v_x] == [x, x]).then(|| self.product(x, Finish::Heads { parts, rotation, heads, cache }))
        };
        if let (Preparation::None, Some(product)) = (preparation, product(targets, Some(rotation))) {
            return Some(vec![product]);
        }
        let prepares_values = raw[2] != v;
        let values = if prepares_values { Target::Value(raw[2]) } else { targets[2] };
        let product = product([Target::Value(raw[0]), Target::Value(raw[1]), values], None);
        let takes_values = prepares_values || (product.is_none() && self.cache_writes == CacheWrites::Fused);
        let parts = raw.into_iter().zip(targets).take(2 + usize::from(takes_values)).collect();
        Some(product.into_iter().chain([Fused::FinishHeads { parts, preparation, rotation, heads, cache }]).collect())
    }

    /// The raw queries, and the rest of what attention needs, if it can do the work of `step` itself. It
    /// can for a single token, whose key no other query needs, where each head has a norm of its own.
    fn as_new_heads(&self, step: &Fused) -> Option<(Value, NewHeads)> {
        let &Fused::FinishHeads { ref parts, preparation, rotation, heads, .. } = step else { return None };
        let (q, k, norms, v) = match (preparation, &parts[..]) {
            (Preparation::Norms(norms), &[(q, _), (k, Target::Keys)]) => (q, k, norms, None),
            (Preparation::AllNorms([of_q, of_k, of_v]), &[(q, _), (k, Target::Keys), (v, _)])
                if of_v.gain.dtype == DType::F32 && !of_v.plus_one =>
            {
                (q, k, [of_q, of_k], Some((v, of_v)))
            }
            _ => return None,
        };
        let by_head = norms.iter().all(|norm| norm.gain.columns == heads.size);
        // A lane holds eight dimensions, and turns all or none of them.
        let in_eights = self.graph.width(rotation.angles).is_multiple_of(8);
        (self.tokens == 1 && by_head && in_eights).then_some((q, NewHeads { k, norms, v, rotation }))
    }

    /// The values before the biases or norms that one kernel can apply to them all.
    fn prepared(&self, [q, k, v]: [Value; 3], head_size: usize) -> ([Value; 3], Preparation) {
        let whole = |value, norm: Norm| norm.gain.columns == self.graph.width(value);
        let alike = |a: Norm, b: Norm| (a.gain.dtype, a.epsilon, a.plus_one) == (b.gain.dtype, b.epsilon, b.plus_one);
        match [q, k, v].map(|value| self.private(value)) {
            [
                Some(&Op::Bias { x: q, bias: a }),
                Some(&Op::Bias { x: k, bias: b }),
                Some(&Op::Bias { x: v, bias: c }),
            ] if [b.dtype, c.dtype] == [a.dtype; 2] => ([q, k, v], Preparation::Biases([a, b, c])),
            [
                Some(&Op::RmsNorm { x: q, norm: a }),
                Some(&Op::RmsNorm { x: k, norm: b }),
                Some(&Op::RmsNorm { x: v, norm: c }),
            ] if alike(a, b) && alike(a, c) && [a, b, c].map(|it| it.gain.columns) == [head_size; 3] => {
                ([q, k, v], Preparation::AllNorms([a, b, c]))
            }
            [Some(&Op::RmsNorm { x: q, norm: a }), Some(&Op::RmsNorm { x: k, norm: b }), _]
                if alike(a, b)
                    && ([a, b].map(|it| it.gain.columns) == [head_size; 2] || whole(q, a) && whole(k, b)) =>
            {
                ([q, k, v], Preparation::Norms([a, b]))
            }
            _ => ([q, k, v], Preparation::None),
        }
    }
}
