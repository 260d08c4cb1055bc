//! Finds the likeliest tokens among a whole vocabulary's logits.

use std::cmp::Ordering;

/// So many logits are compared with the floor at once.
const RUN: usize = 32;
/// Candidates are gathered up to this many beyond those that are wanted, and then thinned.
const SURPLUS: usize = 128;

/// Fills `found` with the `count` likeliest tokens and their logits, in any order. A logit of minus infinity or NaN
/// rules its token out.
pub(super) fn find_likeliest(logits: &[f32], count: usize, found: &mut Vec<(u32, f32)>) {
    found.clear();
    let mut floor = f32::NEG_INFINITY;
    for (run, first_token) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
        // The floor soon rises above nearly all runs. No early exit, so that this is vectorised.
        if !run.iter().fold(false, |any, &logit| any | (logit > floor)) {
            continue;
        }
        found.extend((first_token..).zip(run.iter().copied()).filter(|&(_, logit)| logit > floor));
        if found.len() > count.saturating_add(SURPLUS) {
            keep_likeliest(found, count);
            floor = found.iter().map(|&(_, logit)| logit).fold(f32::INFINITY, f32::min);
        }
    }
    keep_likeliest(found, count);
}

/// Keeps the `count` likeliest of some tokens with their logits, in any order.
pub(super) fn keep_likeliest(tokens: &mut Vec<(u32, f32)>, count: usize) {
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, likeliest_first);
        tokens.truncate(count);
    }
}

/// Of equals, the lower token comes first.
pub(super) fn likeliest_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_are_those_that_a_stable_sort_puts_first() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut found = Vec::new();
        for _ in 0..300 {
            // Few levels make many ties.
            let levels = random.choice([3, 50, 100_000]).unwrap();
            let logits = Vec::from_iter((0..random.usize(..3000)).map(|_| match random.u8(..8) {
                0 => f32::NEG_INFINITY,
                1 => f32::NAN,
                _ => random.i32(-levels..levels) as f32,
            }));
            let count = random.choice([0, 1, 40, 1000, usize::MAX]).unwrap();
            let mut expected = Vec::from_iter((0..).zip(logits.iter().copied()).filter(|it| it.1.is_finite()));
            expected.sort_by_key(|&(_, logit)| -logit as i32);
            expected.truncate(count);

            find_likeliest(&logits, count, &mut found);
            found.sort_by(likeliest_first);
            assert_eq!(found, expected);
        }
    }
}
